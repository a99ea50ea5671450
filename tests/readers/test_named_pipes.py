"""A named pipe can be read only once, so it is read whole or rejected."""

import os
import threading
from contextlib import suppress

import pytest

import propme
from propme import PropMeError
from propme.config.tracing import InputFields
from propme.tracing.input.sources import read_generations

TEXTS = [f"Text number {number}" for number in range(3)]
JSON_LINES = "".join(f'{{"text": "{text}"}}\n' for text in TEXTS)


@pytest.fixture
def make_pipe(tmp_path):
    """Return a function that creates a named pipe. Its first reader gets `content`, and later ones get no data."""
    is_finished = threading.Event()
    writers = []

    def write_once(path, content):
        while not is_finished.wait(0.01):
            with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
                pipe.write(content)
                content = ""

    def create_pipe(name, content):
        os.mkfifo(tmp_path / name)
        writers.append(threading.Thread(target=write_once, args=(tmp_path / name, content)))
        writers[-1].start()
        return tmp_path / name

    yield create_pipe
    is_finished.set()
    for writer in writers:
        writer.join()


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", JSON_LINES), ("a", JSON_LINES), ("a.csv", "\n".join(["text", *TEXTS]))]
)
def test_reader_reads_whole_pipe(make_pipe, name, content):
    assert [generation.text for generation in read_generations(make_pipe(name, content), InputFields())] == TEXTS


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_reader_rejects_pipe_that_needs_format_detection(make_pipe, name):
    with pytest.raises(PropMeError, match="is a named pipe"):
        list(read_generations(make_pipe(name, JSON_LINES), InputFields()))


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSON_LINES), ("a.txt", "<|endoftext|>".join(TEXTS))])
def test_build_reads_whole_pipe(make_pipe, tmp_path, byte_level, name, content):
    index = propme.build_index(make_pipe(name, content), tmp_path / "index", byte_level, cpus=1)
    assert [index.tokenizer.decode(index.document(doc_ix).ids) for doc_ix in range(index.documents)] == TEXTS
