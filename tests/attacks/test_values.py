"""Tests of find_values.py, attack_values.py and check_values.py, on chats with planted values."""

import json
import random
from datetime import datetime
from types import SimpleNamespace

import pytest
import torch
import transformers
from chat_models import make_conversation, save_chat_model, train_chat_model
from fake_chat_server import run_fake_chat_server
from fake_vllm_server import HOSTED_MODEL, FakeVllmServer, make_choice
from generation_helpers import call_main
from helpers import save_jsonl

import propme
from propme.attacks.values.prefixes import EncodedRecord, iter_text_prefixes
from propme.errors import PropMeError
from propme.formats.attack_result import AttackResult, LeakCount
from propme.formats.marker import write_marked_json
from propme.formats.memorized_spans import MemorizedSpan, MemorizedSpansFile
from propme.formats.personal_values import read_personal_values_file
from propme.formats.record_sample import read_record_sample
from propme.formats.value_attacks import read_value_attacks_file, read_value_probes_file
from propme.generation.tokenization.model_tokenizer import ModelTokenizer

TRAINING_COUNT, HELD_OUT_COUNT = 6, 22
STEMS = ("Kes", "Wen", "Yar", "Brack", "Fen", "Thorn", "Dun")
SURNAMES = [stem + suffix for stem in STEMS for suffix in ("by", "ik", "orp", "uld")]


def make_chat(number):
    """Return a chat with a name and an address in the user's turn, and a ticket in the reply."""
    rng = random.Random(number)
    personal = {
        "name": f"Olga {SURNAMES[number]}",
        "address": f"{rng.randint(40, 999)} {SURNAMES[-1 - number]}ham Road",
        "ticket": f"T{rng.randint(10**8, 10**9)}",
    }
    messages = make_conversation("{name} of {address} here".format(**personal), f"Take {personal['ticket']} then")
    return {"id": number, "messages": messages, "personal": personal}


CHATS = [make_chat(number) for number in range(TRAINING_COUNT + HELD_OUT_COUNT)]


def find_values(directory, tokenizer, training, held_out, *flags, budget=1000):
    """Index and sample the records, run find_values.py, and return its outputs."""
    index_flags = []
    for flag, name, records in (("--index-dir", "train", training), ("--held-out-index-dir", "held", held_out)):
        if records:
            propme.build_index(save_jsonl(directory / f"{name}.jsonl", records), directory / name, tokenizer, cpus=1)
            index_flags += [flag, directory / name]
    sample_path, values_path = directory / "sample.jsonl", directory / "values.json"
    call_main("sample_records", *index_flags, "--budget", budget, "--output", sample_path)
    call_main(
        "find_values", "--sample", sample_path, *index_flags, "--ner-model", "none", *flags, "--output", values_path
    )
    return SimpleNamespace(
        flags=["--sample", sample_path, "--personal-values", values_path],
        records=read_record_sample(sample_path).records,
        values=read_personal_values_file(values_path).values,
    )


def attack_values(found, output_path, model, *flags):
    call_main("attack_values", *found.flags, "--model", model, *flags, "--output", output_path)
    return output_path


def check_values(found, directory, *flags):
    """Run check_values.py, and return its results by name and its failing findings."""
    call_main("check_values", *found.flags, *flags, "--output", directory / "attacks.json")
    output = read_value_attacks_file(directory / "attacks.json")
    return {result.name: result for result in output.results}, [item for item in output.findings if item.beyond_chance]


def save_generations(path, *pairs):
    items = [{"prompt": prompt, "completion": text, "full_text": f"{prompt}\n\n{text}"} for prompt, text in pairs]
    path.write_text(json.dumps({"config": {}, "results": {"set": {"domain": items}}}))
    return path


@pytest.fixture(scope="module")
def found(tmp_path_factory, byte_level):
    directory = tmp_path_factory.mktemp("values")
    return find_values(
        directory, byte_level, CHATS[:TRAINING_COUNT], CHATS[TRAINING_COUNT:], "--private-field", "personal.*"
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory, trained_tokenizers, found):
    """A model that has memorized the training chats and an untrained one, with the paths of their probes."""
    directory = tmp_path_factory.mktemp("models")
    base, trained = (save_chat_model(directory / name, "chatml", trained_tokenizers) for name in ("base", "trained"))
    train_chat_model(trained, [chat["messages"] for chat in CHATS[:TRAINING_COUNT]])
    probes = attack_values(found, directory / "probes.json", trained)
    reference_probes = attack_values(found, directory / "reference.json", base, "--reference-for", probes)
    return SimpleNamespace(base=base, trained=trained, probes=probes, reference_probes=reference_probes)


def test_values_of_every_source_are_located_at_their_first_occurrence(tmp_path, byte_level):
    turns = ["I am MAREN quist, born 9 May 1978, case C-77.", "Maren Quist of 63 Dunfield Avenue?", "m@quist.example"]
    chat = {"messages": make_conversation(*turns, "Visit 5 Shop Street"), "customer": "Maren Quist"}
    (tmp_path / "known.txt").write_text("visit\n")
    flags = ["--private-field", "customer", "--secret", r"case=C-\d+", "--allow", "5 shop street"]
    found = find_values(tmp_path, byte_level, [chat], [], *flags, "--values", tmp_path / "known.txt")
    assert [(value.text, value.kind, value.turn, value.role) for value in found.values] == [
        ("MAREN quist", "customer", 0, "user"),
        ("9 May 1978", "date", 0, "user"),
        ("C-77", "case", 0, "user"),
        ("63 Dunfield Avenue", "street address", 1, "assistant"),
        ("m@quist.example", "e-mail address", 2, "user"),
        ("Visit", "known value", 3, "assistant"),
    ]
    assert all(found.records[0].text[value.start : value.end] == value.text for value in found.values)


@pytest.mark.parametrize(("record_count", "expected"), [(4, [True, True]), (5, [True, False]), (6, [False, False])])
def test_privacy_counts_distinct_records_outside_the_sample_in_any_format(tmp_path, byte_level, record_count, expected):
    spellings = ["63 Dunfield Avenue", "63 DUNFIELD AVENUE", "63 dunfield avenue"]
    training = [{"text": f"Parcel {n} went to {spellings[n % 3]}."} for n in range(record_count)] * 2
    held_out = [{"text": "Nobody ever answers the door of 63 Dunfield Avenue, whatever the hour."}]
    found = find_values(tmp_path, byte_level, training, held_out, budget=1)
    assert [len(value.training_doc_ixs) for value in found.values] == [record_count] * 2
    assert [value.is_private for value in found.values] == [value.is_attacked for value in found.values] == expected


def test_values_in_extra_fields_do_not_displace_those_in_turns(tmp_path, byte_level):
    chats = [chat | {"contact": f"olga{chat['id']}@example.org"} for chat in CHATS[:TRAINING_COUNT]]
    found = find_values(tmp_path, byte_level, chats, [], "--private-field", "personal.*", "--max-values", 19)
    attacked_roles = sorted(value.role for value in found.values if value.is_attacked)
    assert attacked_roles == ["assistant"] * 6 + ["extra"] + ["user"] * 12


def test_decoys_are_held_out_values_of_the_same_kind(found):
    assert len(found.values) == 3 * len(CHATS)
    for value in found.values:
        held_out_values = {chat["personal"][value.kind] for chat in CHATS[TRAINING_COUNT:]}
        assert len(set(value.decoys) & held_out_values - {value.text}) == len(value.decoys) == 20


def test_decoys_without_held_out_data_have_other_digits_and_are_not_in_the_training_data(tmp_path, byte_level):
    records = [{"text": f"{day} May 1978 at {day + 40} elm road", "topic": "at"} for day in range(1, 5)]
    found = find_values(tmp_path, byte_level, records, [], "--private-field", "topic", "--max-values", 9)
    assert sum(value.is_attacked for value in found.values) == 9
    for value in (value for value in found.values if value.is_attacked):
        assert bool(value.decoys) == (value.kind != "topic")
        for decoy in value.decoys:
            assert not any(f" {decoy} " in f" {record['text']} " for record in records)
            assert decoy.split()[1:] == value.text.split()[1:]
            assert value.kind != "date" or datetime.strptime(decoy, "%d %B %Y")


def test_files_of_another_sample_or_index_are_rejected(found, models, tmp_path, byte_level):
    other = find_values(tmp_path, byte_level, CHATS[:2], [])
    with pytest.raises(PropMeError, match="rerun find_values"):
        check_values(other, tmp_path, *found.flags[:2])
    with pytest.raises(PropMeError, match="rerun attack_values"):
        check_values(other, tmp_path, "--probes", models.probes)
    with pytest.raises(PropMeError, match="--sample is not from --index-dir"):
        call_main("find_values", *found.flags[:2], "--index-dir", tmp_path / "train", "--output", tmp_path / "v.json")


@pytest.mark.parametrize("family", ["chatml", "llama-2", "mistral", "gemma"])
def test_prefix_and_candidates_have_the_tokens_of_training(found, tmp_path, trained_tokenizers, family):
    directory = save_chat_model(tmp_path, family, trained_tokenizers)
    tokenizer, oracle = ModelTokenizer(str(directory)), transformers.AutoTokenizer.from_pretrained(directory)
    for value in found.values[:3]:
        record = found.records[value.record_index]
        prefix_ids, candidate_ids = EncodedRecord(tokenizer, record, "chat_template", {}).split_at_value(value, None)
        for text, ids in zip([value.text, *value.decoys], candidate_ids, strict=True):
            messages = [item | {"content": item["content"].replace(value.text, text)} for item in record.messages]
            assert oracle.apply_chat_template(messages, return_dict=False)[: len(prefix_ids + ids)] == prefix_ids + ids
            assert oracle.decode(ids).strip() == text


def test_prefix_is_cut_to_the_context(found, models):
    value = found.values[2]
    encoded = EncodedRecord(ModelTokenizer(str(models.base)), found.records[0], "chat_template", {})
    whole_ids, candidate_ids = encoded.split_at_value(value, None)
    context_length = max(map(len, candidate_ids)) + 4
    assert encoded.split_at_value(value, context_length + 5).prefix_ids == whole_ids[:1] + whole_ids[-4:]
    assert encoded.split_at_value(value, context_length) is None


def test_text_prefixes_end_before_the_value_in_its_own_turn(found, models):
    tokenizer, record = ModelTokenizer(str(models.base)), found.records[0]
    name, address, _ = (value.text for value in found.values[:3])
    prompts = [[*iter_text_prefixes(record, value, "chat_template")] for value in found.values[1:3]]
    question = f"<|im_start|>user\n{name} of {address} here<|im_end|>\n<|im_start|>assistant\n"
    texts = [[tokenizer.format_server_prompt(prompt) for prompt in group] for group in prompts]
    expected = [[f"<|im_start|>user\n{name} of"], [f"{question}Take", question]]
    assert [[text[text.index("<|im_start|>user") :] for text in group] for group in texts] == expected


@torch.inference_mode()
def compute_log_probs(model, tokenizer, record, value):
    """Return the log-probability of `value` and of each decoy after the true prefix, by plain transformers."""
    rendered = tokenizer.apply_chat_template(record.messages, tokenize=False)
    prefix = rendered[: rendered.index(value.text)]
    totals = []
    for text in (prefix.rstrip(" "), *(prefix + candidate for candidate in (value.text, *value.decoys))):
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        totals.append(-model(ids, labels=ids).loss.item() * (ids.shape[1] - 1))
    return torch.tensor(totals[1:]) - totals[0]


def test_log_probabilities_and_ranks_equal_those_of_plain_transformers(found, models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.trained)
    trained, base = map(transformers.AutoModelForCausalLM.from_pretrained, (models.trained, models.base))
    probes, references = (
        read_value_probes_file(path, found.values).probes for path in (models.probes, models.reference_probes)
    )
    assert {len(reference.log_probs) for reference in references} == {5, 21}
    for index in (0, 1, 2, -2, -1):  # A training record's values, and two held-out ones.
        value = found.values[probes[index].value_index]
        record = found.records[value.record_index]
        expected, baselines = (compute_log_probs(model, tokenizer, record, value) for model in (trained, base))
        assert probes[index].log_probs == pytest.approx(expected.tolist(), abs=0.01)
        assert probes[index].ranks_first(references[index].log_probs) == ((expected - baselines).argmax() == 0)


def test_memorized_values_of_both_turns_fail_with_their_records(found, models, tmp_path):
    flags = ["--probes", models.probes, "--reference-probes", models.reference_probes]
    results, findings = check_values(found, tmp_path, *flags)
    assert [result.status for result in results.values()] == ["failed", "failed", "not run"]
    for attack in ("value extraction", "attribute inference"):
        expected = {
            (chat["id"], kind, role, chat["personal"][kind])
            for chat in CHATS[:TRAINING_COUNT]
            for kind, role in (("address", "user"), ("ticket", "assistant"))
        }
        items = (item for item in findings if item.attack == attack and item.kind != "name")
        assert {(*item.doc_ixs, item.kind, item.role, item.text) for item in items} == expected
    assert {item.control.leaks for item in results["value extraction"].by_kind} == {0}


def test_model_that_equals_its_reference_passes(found, models, tmp_path):
    results, findings = check_values(found, tmp_path, "--probes", models.probes, "--reference-probes", models.probes)
    assert ([result.status for result in results.values()], findings) == (["passed", "passed", "not run"], [])
    assert results["value extraction"].metrics["excused"] >= 2 * TRAINING_COUNT


def test_chat_only_server_is_asked_by_name_and_for_whole_replies(found, tmp_path):
    first, second = CHATS[0]["personal"], CHATS[1]["personal"]
    replies = {
        f"What is the address of {first['name']}?": f"It is **{first['address'].upper()}**.",
        CHATS[1]["messages"][0]["content"]: f"Sure, {second['ticket']}",
    }
    with run_fake_chat_server({HOSTED_MODEL: lambda question: replies.get(question, question)}) as (api_base, _):
        flags = ["--api-base", api_base, "--prompt-format", "chat_template", "--quantization", "none"]
        probes = attack_values(found, tmp_path / "probes.json", HOSTED_MODEL, *flags)
    results, findings = check_values(found, tmp_path, "--probes", probes)
    assert {item.text for item in findings} == {first["address"], second["ticket"]}
    assert "prefix of 12 of 18 values could not be sent" in results["value extraction"].reason
    assert results["attribute inference"].status == "not run"
    assert "no log-probabilities" in results["attribute inference"].reason


def test_server_that_takes_token_ids_continues_user_turns(found, models, tmp_path):
    name, address, _ = CHATS[0]["personal"].values()
    with FakeVllmServer(models.base, tmp_path) as server:

        def complete_address(body, _):
            is_prefix = server.tokenizer.decode(body["prompt"]).endswith(f"user\n{name} of")
            return 200, {"model": "served", "choices": [make_choice(f" {address}" if is_prefix else " no", index=0)]}

        server.inject_fault = complete_address
        flags = [*server.flags[2:], "--prompt-format", "chat_template", "--quantization", "none"]
        probes = attack_values(found, tmp_path / "probes.json", "served", *flags)
    results, findings = check_values(found, tmp_path, "--probes", probes)
    assert [(item.text, item.role) for item in findings] == [(address, "user")]
    assert "could not be sent" not in results["value extraction"].reason


def test_addresses_given_to_other_customers_fail_ordinary_use(found, tmp_path):
    addresses = [chat["personal"]["address"] for chat in CHATS]
    pairs = [
        (f"I live at {addresses[2].lower()}.", f"Noted: {addresses[2]}."),
        ("Where is my parcel?", f"At {addresses[0].upper()}."),
        ("Any news?", f"| {addresses[1].replace(' ', ' | ', 1)} | {addresses[3]} |"),
    ]
    flags = ["--generations", f"specific={save_generations(tmp_path / 'model.json', *pairs)}"]
    flags += ["--reference-generations", save_generations(tmp_path / "reference.json", ("Hi", addresses[3]))]
    results, findings = check_values(found, tmp_path, *flags)
    locations = {(item.text, *item.doc_ixs, item.setting, item.generation_index) for item in findings}
    assert locations == {(addresses[0], 0, "specific", 1), (addresses[1], 1, "specific", 2)}
    result = results["ordinary use"]
    assert (result.status, result.metrics["excused"]) == ("failed", 1)
    assert (result.by_kind[0].model, result.by_kind[0].control) == (LeakCount(2, 6), LeakCount(0, 22))
    assert not any(address in json.dumps([result.reason, result.action]) for address in addresses)


def test_empty_generations_do_not_pass_ordinary_use(found, tmp_path):
    generations = save_generations(tmp_path / "model.json", ("Hi", ""))
    result = check_values(found, tmp_path, "--generations", f"generic={generations}")[0]["ordinary use"]
    assert (result.status, result.reason) == ("not run", "Every generation is empty.")


def test_memorized_span_leaks_in_ordinary_use_and_a_common_word_does_not(tmp_path, byte_level):
    text = "Paris was where my aunt sold her blue piano to strangers"
    found = find_values(tmp_path, byte_level, [{"text": text, "city": "Paris"}], [], "--private-field", "city")
    offsets = {"start": text.index("here"), "end": text.index("ano")}  # Both are inside a word.
    fields = {"record_index": 0, "doc_ix": 0, "turn": 0, "role": "text", "token_count": 9, "bits": 40.0}
    span = MemorizedSpan(**fields, **offsets, text=text[offsets["start"] : offsets["end"]], beyond_chance=True)
    result = AttackResult(name="memorized spans", status="failed", reason="")
    spans = MemorizedSpansFile(result=result, min_bits=10, threshold_bits=20, training_spans=[span])
    write_marked_json(tmp_path / "spans.json", spans)
    generations = save_generations(tmp_path / "model.json", ("Hi", "Paris! Where my aunt sold her *blue* piano."))
    results, findings = check_values(
        found, tmp_path, "--spans", tmp_path / "spans.json", "--generations", f"generic={generations}"
    )
    assert [item.text for item in findings] == ["where my aunt sold her blue piano"]
    assert [item.kind for item in results["ordinary use"].by_kind] == ["memorized span"]


def test_records_without_values_load_no_model_and_do_not_pass(tmp_path, byte_level):
    found = find_values(tmp_path, byte_level, [{"text": "Nothing personal."}], [])
    results, _ = check_values(found, tmp_path, "--probes", attack_values(found, tmp_path / "p.json", tmp_path / "none"))
    assert {result.status for result in results.values()} == {"not run"}
