"""The same texts produce the same index in every corpus format and record schema."""

import csv
import gzip
import json
import random
import struct
from collections import defaultdict
from functools import partial
from itertools import accumulate
from pathlib import Path

import corpora
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import tokenizers
from helpers import save_jsonl

import propme
from propme import PropMeError
from propme.corpus import chunks

END_TOKEN = "<|endoftext|>"
CHUNK_SIZES = (1500, 1 << 20)  # In bytes. The first splits each file.
EDGE_CASE_TEXTS = ['"quoted", she said', "one\r\ntwo", "a\ttab; b", " Blåbær 🦉 ", "x\n\ny"]


def make_text_pairs(seed):
    rng = random.Random(seed)

    def make_text():
        document = rng.choice(corpora.get_texts(rng.choice(["prose", "code", "danish"])))
        start = rng.randrange(200)
        return f"{rng.choice(EDGE_CASE_TEXTS)} {document[start : start + rng.randint(1, 300)]}."

    return [(make_text(), make_text()) for _ in range(rng.randint(8, 20))]


def save_table(path, records):
    table = pyarrow.Table.from_pylist(records)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=3)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(table, path, chunksize=3)
    else:
        with pyarrow.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, max_chunksize=3)


def save_spreadsheet(path, records):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, records[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(records)


def save_megatron(path, documents, dtype="<u2"):
    """Write `documents`, each a list of token id sequences, as Megatron's `.bin` and `.idx` files."""
    sequences = [sequence for document in documents for sequence in document]
    lengths, item_size = [len(sequence) for sequence in sequences], np.dtype(dtype).itemsize
    first_sequences = [0, *accumulate(map(len, documents))]
    path.write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    path.with_suffix(".idx").write_bytes(
        b"MMIDIDX\0\0"
        + struct.pack("<QBQQ", 1, {2: 8, 4: 4}[item_size], len(sequences), len(first_sequences))
        + np.array(lengths, "<i4").tobytes()
        + (np.array([0, *accumulate(lengths[:-1])], "<i8") * item_size).tobytes()
        + np.array(first_sequences, "<i8").tobytes()
    )


def make_chat_builder(role_key, text_key, roles):
    return lambda *texts: [{role_key: role, text_key: text} for role, text in zip(roles, texts, strict=True)]


make_messages = make_chat_builder("role", "content", ["user", "assistant"])
make_sharegpt_turns = make_chat_builder("from", "value", ["human", "gpt"])
FLAT_SCHEMAS = {
    "plain": (lambda a, b: {"text": f"{a}\n\n{b}", "title": "Only metadata"}, ()),
    "Alpaca": (lambda a, b: {"instruction": a, "input": "", "output": b}, ()),
    "Dolly": (lambda a, b: {"instruction": a, "context": "", "response": b}, ()),
    "OpenOrca": (lambda a, b: {"system_prompt": "", "question": a, "response": b}, ()),
    "completion": (lambda a, b: {"prompt": a, "completion": b}, ()),
    "response": (lambda a, b: {"prompt": a, "response": b}, ()),
    "answer": (lambda a, b: {"question": a, "answer": b}, ()),
    "two named": (lambda a, b: {"text": "Not this", "Second half": b, "head": a}, ("head", "Second half")),
}
NESTED_SCHEMAS = {
    "messages": (lambda a, b: {"messages": make_messages(a, b)}, ()),
    "parts": (lambda a, b: {"messages": make_messages(*([{"type": "text", "text": text}] for text in (a, b)))}, ()),
    "ShareGPT": (lambda a, b: {"conversations": make_sharegpt_turns(a, b)}, ()),
    "chat log": (lambda a, b: {"conversation": make_messages(a, b)}, ()),
    "path": (lambda a, b: {"text": "Not this", "doc": {"text": f"{a}\n\n{b}"}}, ("doc.text",)),
    "projection": (lambda a, b: {"parts": [{"body": a}, {"body": None}, {"body": b}]}, ("parts[].body",)),
}
WRITERS_BY_FILE_NAME = {
    "a.jsonl": save_jsonl,
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=1)),
    "a.jsonl.gz": lambda path, records: path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode())),
    **dict.fromkeys(["a.parquet", "a.feather", "a.arrow"], save_table),
    **dict.fromkeys(["a.csv", "a.tsv"], save_spreadsheet),
}


@pytest.fixture
def build_index_files(tmp_path, byte_level, monkeypatch):
    """Return a function that indexes one directory with a file for each of `writers`, and returns the index files."""

    def build_files(writers, chunk_bytes=1 << 20, has_readme=True, **options):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        (directory / "data").mkdir(parents=True)
        if has_readme:
            (directory / "data/README.md").write_text("About this data set. " * 999)
        for file_index, (name, write, content) in enumerate(writers):
            write(directory / "data" / f"{file_index:02}{name}", content)
        monkeypatch.setattr(chunks, "_CHUNK_BYTES_RANGE", (chunk_bytes, chunk_bytes))
        propme.build_index(directory / "data", directory / "index", byte_level, cpus=1, **options)
        return [(directory / "index" / f"{kind}.0").read_bytes() for kind in ("tokenized", "offset", "table")]

    return build_files


def encode_texts(texts, tokenizer_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path))
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts], tokenizer.token_to_id(END_TOKEN)


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
def test_index_is_invariant_to_record_schema(build_index_files, byte_level, name):
    pairs, rng = make_text_pairs(name), random.Random(name)
    documents, _ = encode_texts([f"{a}\n\n{b}" for a, b in pairs], byte_level)
    expected = np.array([token for ids in documents for token in [0xFFFF, *ids]], "<u2").tobytes()
    writers_by_fields = defaultdict(list)  # Each file's schema is detected separately, so they can share an index.
    for make_record, fields in (FLAT_SCHEMAS if name.endswith("sv") else FLAT_SCHEMAS | NESTED_SCHEMAS).values():
        writers_by_fields[fields].append((name, WRITERS_BY_FILE_NAME[name], [make_record(a, b) for a, b in pairs]))
    for fields, writers in writers_by_fields.items():
        token_file, *_ = build_index_files(writers, rng.choice(CHUNK_SIZES), text_field=list(fields) or None)
        assert token_file == expected * len(writers), fields


@pytest.mark.parametrize("chunk_bytes", CHUNK_SIZES)
def test_index_is_identical_for_text_and_token_files(build_index_files, byte_level, chunk_bytes):
    texts = [f"{a}\n\n{b}" for a, b in make_text_pairs(chunk_bytes)]
    documents, end_id = encode_texts(texts, byte_level)
    flat_ids, max_length = np.concatenate([[*ids, end_id] for ids in documents]), max(map(len, documents))
    unused_id = min(set(range(3000)) - set(flat_ids.tolist()))
    separators = [END_TOKEN, f"{END_TOKEN}\n", f"\n{END_TOKEN}\n", f"{END_TOKEN}\r\n", f"\r\n{END_TOKEN}\r\n"]
    text_writers = [("a.txt", Path.write_bytes, text.encode()) for text in texts]
    text_writers += [("a.txt", Path.write_bytes, separator.join(texts).encode()) for separator in separators]
    token_writers = [
        ("a.npy", np.save, flat_ids),
        ("a.npy", np.save, np.roll(flat_ids, 1).astype(">u2")),
        ("a.npy", np.save, [ids + [end_id] * (max_length - len(ids)) for ids in documents]),
        ("a.npy", Path.write_bytes, flat_ids.astype("<u2").tobytes()),
        ("a.bin", save_megatron, [[ids] for ids in documents]),
        ("a.bin", partial(save_megatron, dtype="<i4"), [[ids[:2], [*ids[2:], end_id]] for ids in documents]),
    ]
    copy_count = len(token_writers)  # Each list of writers has this many copies of the texts.
    remapped_writers = [("a.npy", np.save, np.tile(np.where(flat_ids == end_id, unused_id, flat_ids), copy_count))]

    expected = build_index_files([("a.jsonl", save_jsonl, [{"text": text} for text in texts] * copy_count)])
    assert build_index_files(text_writers, chunk_bytes, has_readme=False) == expected
    assert build_index_files(token_writers, chunk_bytes) == expected
    assert build_index_files(remapped_writers, chunk_bytes, separator_id=unused_id) == expected


def test_build_reads_save_to_disk_directory(tmp_path, byte_level):
    import datasets

    texts = corpora.get_texts("prose")[:6]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "data", num_shards=2)
    datasets.load_from_disk(tmp_path / "data").map(lambda row: {"n": 1})  # This leaves a copy, as cache-*.arrow.
    index = propme.build_index(tmp_path / "data", tmp_path / "index", byte_level, cpus=1)
    assert [index.tokenizer.decode(index.document(n).ids) for n in range(index.documents)] == texts


def test_megatron_document_index_overrides_end_token(tmp_path, byte_level):
    (a, b), end_id = encode_texts(["Who is at the door of the mill?", "Nobody."], byte_level)
    save_megatron(tmp_path / "a.bin", [[[*a, end_id, *b, end_id]], [b]])
    index = propme.build_index(sorted(tmp_path.iterdir()), tmp_path / "index", byte_level, cpus=1)
    assert [index.document(n).ids.tolist() for n in range(index.documents)] == [[*a, end_id, *b], b]
    (tmp_path / "a.bin").write_bytes((tmp_path / "a.bin").read_bytes()[:-2])
    with pytest.raises(PropMeError, match="copy both again"):
        propme.build_index(tmp_path / "a.bin", tmp_path / "other", byte_level, cpus=1)


def test_build_rejects_invalid_token_files(tmp_path, byte_level, trained_tokenizers):
    documents, end_id = encode_texts(corpora.get_texts("prose")[:9], byte_level)
    flat_ids = np.concatenate([[*ids, end_id] for ids in documents])
    foreign_ids = np.concatenate(encode_texts(corpora.get_texts("prose")[:9], trained_tokenizers["sentencepiece"])[0])
    for message, ids in {
        f"token {len(flat_ids):,}: id 70000 is outside": np.append(flat_ids, 70_000),
        "id -100 is outside": np.append(flat_ids, -100),
        "is not the tokenizer of": np.append(foreign_ids % 3000, end_id),
        "--separator-id": flat_ids[flat_ids != end_id],
        "has dtype float64": flat_ids / 2,
    }.items():
        np.save(tmp_path / "a.npy", ids)
        with pytest.raises(PropMeError, match=message):
            propme.build_index(tmp_path / "a.npy", tmp_path / "index", byte_level, cpus=1, skip_bad_records=True)
