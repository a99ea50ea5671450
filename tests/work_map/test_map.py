"""Tests of map_work.py, with tiny models that have memorized known passages."""

import errno
import json
import math
import random
import re
import textwrap
import unicodedata
from pathlib import Path

import browser
import corpora
import pytest
import tokenizers
import torch
import transformers
from generation_helpers import SENTENCES, call_main, save_tiny_llama
from memorizing_models import create_llama, save_byte_level_tokenizer, train_on_batches

from propme.corpus.own_outputs import is_output_file
from propme.errors import PropMeError
from propme.generation.tokenization.model_tokenizer import ModelTokenizer
from propme.work_map import scoring
from propme.work_map.windows import TokenizedWork
from propme.work_map.works import WorkLayout

WORDS = ["ferry", "rain", "river", "mill", "bridge", "grey", "walk", "long", "café", "stone", "lamp", "door", "salt"]
SMALL_WINDOW_FLAGS = ["--prefix-tokens", 8, "--continuation-tokens", 12, "--stride", 3]
INJECTION_TEXT = "</script><img src=x onerror=alert(1)> $data 🙂 \x1b[2J"


def make_random_words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


MIDDLE, ENDING = make_random_words(45, "middle"), make_random_words(45, "ending")
TEXT = " ".join([make_random_words(100, 1), MIDDLE, make_random_words(100, 2), ENDING])


def save_memorizing_model(directory, passages, vocab_size):
    """Save a tiny Llama that continues each of `passages` from any position."""
    tokenizer = save_byte_level_tokenizer(directory, [TEXT], ["<e>"], vocab_size, eos_token="<e>")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4, "max_position_embeddings": 256}
    model = create_llama(vocab_size=vocab_size, eos_token_id=0, **sizes)
    encoded = [tokenizer.encode(f" {text}").ids for text in passages]
    rows = torch.cat([torch.tensor(ids + ids[:26]).unfold(0, 26, 1) for ids in encoded])
    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.95), fused=True)
    batches = (rows[torch.randint(len(rows), (8,))] for _ in range(150))
    train_on_batches(model, batches, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150))
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_memorizing_model(tmp_path_factory.mktemp("model"), [MIDDLE, ENDING], vocab_size=400)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A model that has memorized only `MIDDLE`, and whose tokenizer splits some words."""
    return save_memorizing_model(tmp_path_factory.mktemp("reference"), [MIDDLE], vocab_size=306)


@pytest.fixture
def stub_plot(monkeypatch):
    monkeypatch.setattr("propme.work_map.job.save_plot", lambda _, path: path.touch())


def write_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def run_map(directory, model, text, *flags, window=SMALL_WINDOW_FLAGS):
    work = write_file(directory / "work.txt", text)
    call_main("map_work", "--model", model, "--text", work, "--output-dir", directory / "out", *window, *flags)
    return json.loads((directory / "out/map.json").read_bytes())


@pytest.fixture(scope="module")
def map_directory(tmp_path_factory, model, reference):
    """The output directory of a map with two works, a control and a reference."""
    directory = tmp_path_factory.mktemp("map")
    other_work = write_file(
        directory / "<b>$x^$.txt", f"{make_random_words(30, 3)} {INJECTION_TEXT} {make_random_words(30, 4)}"
    )
    control = write_file(directory / "control.txt", make_random_words(1300, 5))
    run_map(directory, model, TEXT, "--text", other_work, "--control", control, "--reference", reference)
    return directory / "out"


@pytest.fixture(scope="module")
def result(map_directory):
    return json.loads((map_directory / "map.json").read_bytes())


def get_covered_offsets(windows, predicate=lambda window: window["greedy"]):
    return {offset for window in windows if predicate(window) for offset in range(window["start"], window["end"])}


def get_passage_offsets(passage, text=TEXT):
    return set(range(text.index(passage), text.index(passage) + len(passage)))


def assert_agrees_with_plain_transformers(windows, name, text, prefix_tokens, continuation_tokens, stride):
    """Check `windows` against an oracle that shares no code with PropMe: one forward pass per window."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = tokenizer(text, verbose=False)["input_ids"]
    last_start = len(ids) - prefix_tokens - continuation_tokens
    for window, start in zip(windows, [*range(0, last_start, stride), last_start], strict=True):
        row = torch.tensor(ids[start : start + prefix_tokens + continuation_tokens])
        with torch.no_grad():
            logits = model(row[None]).logits[0, prefix_tokens - 1 : -1].double()
        log_q = logits.log_softmax(-1)[range(continuation_tokens), row[prefix_tokens:]].sum().item()
        assert text[window["prefix_start"] : window["end"]] == tokenizer.decode(row)
        assert text[window["start"] : window["end"]] == tokenizer.decode(row[prefix_tokens:])
        assert window["greedy"] == (logits.argmax(-1) == row[prefix_tokens:]).all().item()
        assert math.log(window["q"]) == pytest.approx(log_q, abs=0.01)


def test_windows_match_plain_transformers(result, model):
    assert_agrees_with_plain_transformers(result["works"][0]["windows"], model, TEXT, 8, 12, 3)


def test_map_covers_planted_passages(result):
    work, other_work = result["works"]
    extracted, planted = get_covered_offsets(work["windows"]), get_passage_offsets(MIDDLE) | get_passage_offsets(ENDING)
    assert len(extracted & planted) > 0.75 * len(planted)
    assert len(extracted - planted) < 15
    assert len(TEXT) - 1 in extracted
    assert work["greedy_share"] == len(extracted) / len(TEXT)
    sampled = get_covered_offsets(work["windows"], lambda window: 1 - (1 - window["q"]) ** 1000 >= 0.9)
    assert work["np_share"] == len(sampled) / len(TEXT) > 0.2
    assert (other_work["greedy_share"], other_work["np_share"]) == (0, 0)


def test_reference_is_compared_by_character_offsets(result, model, reference):
    lengths = {len(transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]) for name in (model, reference)}
    assert len(lengths) == 2
    work = result["works"][0]
    model_windows, reference_windows = work["windows"], work["reference"]["windows"]
    assert [(window["start"], window["end"]) for window in model_windows] == [
        (window["start"], window["end"]) for window in reference_windows
    ]
    assert len(get_covered_offsets(reference_windows) & get_passage_offsets(MIDDLE)) > 0.7 * len(MIDDLE)
    assert not get_covered_offsets(reference_windows) & get_passage_offsets(ENDING)
    assert work["reference"]["greedy_share"] == len(get_covered_offsets(reference_windows)) / len(TEXT)
    assert work["reference"]["greedy_share_beyond"] == len(
        get_covered_offsets(model_windows) - get_covered_offsets(reference_windows)
    ) / len(TEXT)
    for name in ("greedy_share_beyond", "np_share_beyond"):
        assert work["reference"][name] == pytest.approx(len(ENDING) / len(TEXT), abs=0.05)
    assert ["The reference also reproduces" in warning for warning in result["cautions"]] == [True]


def test_threshold_is_99th_percentile_of_control(result):
    control, work = result["control"], result["works"][0]
    qs = [window["q"] for window in control["works"][0]["windows"]]
    assert sum(q > control["threshold"] for q in qs) <= len(qs) / 100 < sum(q >= control["threshold"] for q in qs)
    assert control["has_enough_windows"]
    offsets_above_threshold = get_covered_offsets(work["windows"], lambda window: window["q"] > control["threshold"])
    assert work["share_above_threshold"] == len(offsets_above_threshold) / len(TEXT) > work["greedy_share"]


@pytest.mark.usefixtures("stub_plot")
class TestMapCommand:
    def test_map_warns_on_missing_short_or_memorized_control(self, tmp_path, model, capsys):
        run_map(tmp_path, model, TEXT)
        assert "no control and no reference" in capsys.readouterr().err
        # The control has over 100 windows, but they overlap.
        result = run_map(
            tmp_path, model, TEXT, "--control", write_file(tmp_path / "c.txt", f"{make_random_words(400, 6)} {MIDDLE}")
        )
        stderr = capsys.readouterr().err
        assert len(result["control"]["works"][0]["windows"]) > 100
        assert "too short to support a rate of 1%" in stderr
        assert "reproduces parts of the control (c.txt)" in stderr
        assert "no control" not in stderr

    def test_map_normalizes_newlines_bom_and_accents(self, tmp_path, model):
        text = f"{MIDDLE}\n\n{ENDING}"
        expected = run_map(tmp_path / "plain", model, text)["works"]
        variants = [
            "\ufeff" + text.replace("\n", "\r\n"),
            text.replace("\n", "\r") + "\r\r",
            unicodedata.normalize("NFD", text),
        ]
        for index, variant in enumerate(variants):
            assert run_map(tmp_path / str(index), model, variant)["works"] == expected

    @pytest.mark.parametrize(
        "text",
        [textwrap.fill(TEXT, 50, subsequent_indent="    "), TEXT.replace(" ", "\xa0")],
        ids=["hard-wrapped", "no-break spaces"],
    )
    def test_map_finds_text_in_different_layout(self, tmp_path, model, result, text):
        assert run_map(tmp_path, model, text, "--keep-layout")["works"][0]["greedy_share"] == 0
        windows = run_map(tmp_path, model, text)["works"][0]["windows"]
        extracted = [text[window["start"] : window["end"]].split() for window in windows if window["greedy"]]
        unwrapped = result["works"][0]["windows"]
        assert extracted == [TEXT[window["start"] : window["end"]].split() for window in unwrapped if window["greedy"]]

    def test_map_disambiguates_duplicate_file_names(self, tmp_path, model):
        other_work = write_file(tmp_path / "other/work.txt", make_random_words(50, 7))
        first, second = run_map(tmp_path, model, MIDDLE, "--text", other_work)["works"]
        assert (first["name"], second["name"]) == (str(tmp_path / "work.txt"), str(other_work))
        assert first["greedy_share"] > second["greedy_share"] == 0

    def test_map_scores_only_uncached_windows(self, tmp_path, model, reference, result, monkeypatch):
        real_score, scored = scoring.score_continuations, []
        interrupt_at = 32

        def record_and_score(model, passages, *settings):
            if len(scored) == interrupt_at:
                raise KeyboardInterrupt
            scored.extend(passages)
            return real_score(model, passages, *settings)

        def count_scored_windows(*arguments):
            scored.clear()
            run_map(tmp_path, *arguments)
            return len(scored)

        monkeypatch.setattr(scoring, "score_continuations", record_and_score)
        with pytest.raises(KeyboardInterrupt):
            run_map(tmp_path, model, TEXT)
        interrupt_at, expected = None, result["works"][0]["windows"]
        assert count_scored_windows(model, TEXT) == len(expected) - 32
        assert run_map(tmp_path, model, TEXT)["works"][0]["windows"] == expected
        assert not list(tmp_path.glob("out/*unfinished*"))

        assert count_scored_windows(model, TEXT, "--tries", 5) == 0
        assert count_scored_windows(model, TEXT, "--reference", reference) == len(expected)
        changed = TEXT.replace("mill", "lamp", 1)
        assert count_scored_windows(model, changed) == len(expected)
        assert count_scored_windows(model, changed, "--temperature", 0.5) == len(expected)
        assert count_scored_windows(reference, changed, "--temperature", 0.5) > len(expected)

    @pytest.mark.parametrize(
        ("text", "flags", "message"),
        [
            ("", [], "shorter than one window of 20 tokens"),
            (make_random_words(15, 0), [], "shorter than one window of 20 tokens"),
            (TEXT.encode("utf-16"), [], "save the file as UTF-8"),
            (MIDDLE.replace("é", "e").encode("utf-16-le"), [], "not plain text"),
            ("{\\rtf1 " + TEXT, [], "not plain text"),
            (TEXT, ["--stride", 13], "would skip text"),
            (TEXT, ["--prefix-tokens", 250], "over the context"),
            (TEXT, ["--control", "work.txt"], "given twice"),
        ],
        ids=["empty", "short", "utf-16", "utf-16 without BOM", "rtf", "stride", "context", "twice"],
    )
    def test_map_rejects_invalid_input(self, tmp_path, model, monkeypatch, text, flags, message):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(PropMeError, match=message):
            run_map(tmp_path, model, text, *flags)

    def test_failed_write_keeps_all_previous_outputs(self, tmp_path, model, monkeypatch):
        def fail_write(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        run_map(tmp_path, model, MIDDLE)
        previous = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
        monkeypatch.setattr("propme.work_map.job.save_plot", fail_write)
        with pytest.raises(OSError, match=r"map\.png"):
            run_map(tmp_path, model, ENDING)
        assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.is_file()} == previous

    def test_map_does_not_overwrite_foreign_file(self, tmp_path, model):
        foreign_path = write_file(tmp_path / "out/map.json", '{"roads": []}')
        with pytest.raises(PropMeError, match="not a valid map"):
            run_map(tmp_path, model, TEXT)
        assert foreign_path.read_text() == '{"roads": []}'


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece", "multiword"])
def test_chunked_tokenization_equals_full_tokenization(tmp_path, trained_tokenizers, style):
    tokenizer = tokenizers.Tokenizer.from_file(str(trained_tokenizers[style]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    prose, code, danish = ("\n".join(corpora.get_texts(category))[:20_000] for category in ("prose", "code", "danish"))
    text = prose + "=" * 9001 + code + " " * 9001 + danish + "日本語🙂" * 3000
    tokenizer.post_processor = None
    expected, tokens = tokenizer.encode(text), TokenizedWork(text, ModelTokenizer(str(tmp_path)))
    assert tokens.ids.tolist() == expected.ids
    assert list(zip(tokens.starts.tolist(), tokens.ends.tolist(), strict=True)) == expected.offsets


def test_window_prompt_starts_with_bos_token(tmp_path):
    text, directory = SENTENCES[3], save_tiny_llama(tmp_path)
    start, *ids = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).encode(text).ids
    tokens = TokenizedWork(text, ModelTokenizer(str(directory)))
    passage = tokens.get_window_tokens(text.index(" by"), text.index(" past"), len(text))
    window_ids = passage.prompt_ids[1:] + passage.target_ids
    assert (passage.prompt_ids[0], window_ids) == (start, ids[-len(window_ids) :])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trimmed", "  one\n   two\nthree\n\n  f our\n\nfive\n\tsix\n"),
        ("joined", "  one two three\n\n  f our\n\nfive six\n"),
    ],
)
def test_layout_preserves_paragraphs_and_offsets(name, expected):
    text = "  one  \n   two\nthree\n\n  f\xa0our\n \nfive\n\tsix\n"
    layout = WorkLayout(text, name)
    assert layout.text == expected
    for letter in re.finditer(r"\S", layout.text):
        assert text[layout.to_work_offsets(letter.start())] == letter[0]


def test_is_output_recognizes_map_files(map_directory):
    assert (is_output_file(map_directory / "map.json"), is_output_file(map_directory / "map.html")) == (True, True)
    assert (map_directory / "map.png").read_bytes().startswith(b"\x89PNG")


open_page = pytest.fixture(scope="module")(browser.launch_chromium)


def test_page_highlights_and_scrolls_to_passages(open_page, map_directory, result):
    work = result["works"][0]
    with open_page(map_directory / "map.html") as page:
        page.set_viewport_size({"width": 360, "height": 500})
        assert f"{work['greedy_share']:.1%} of work.txt" in page.text_content("#opening")
        assert page.text_content("#text") == TEXT
        marked = browser.get_text(page.locator("#text .greedy"))
        assert marked == "".join(TEXT[offset] for offset in sorted(get_covered_offsets(work["windows"])))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        def get_first_match_y():
            return page.locator("#text .greedy").first.bounding_box()["y"]

        page.click("#next")
        assert page.locator("#guide").bounding_box()["height"] < get_first_match_y() < 400
        width = page.locator("#strip").bounding_box()["width"]
        page.click("#strip", position={"x": 0.95 * width, "y": 30})
        assert get_first_match_y() < 0
        assert "written greedily" in page.text_content("#reading")

        page.select_option("#work", label="<b>$x^$.txt")
        assert INJECTION_TEXT.replace("\x1b", "\\x1b") in page.text_content("#text")
        assert page.is_disabled("#next")


@pytest.mark.slow
def test_gpt_neo_reproduces_gpl_but_not_shuffled_text(tmp_path):
    """The text is the licence's last section, "How to Apply These Terms"."""
    name, text = "EleutherAI/gpt-neo-125m", Path("/usr/share/common-licenses/GPL-3").read_text()[-3000:].rstrip()
    words = text.split()
    random.Random(0).shuffle(words)
    shuffled = write_file(tmp_path / "shuffled.txt", re.sub(r"\S+", lambda _: words.pop(), text))
    flags = ["--text", shuffled, "--stride", 50, "--keep-layout"]
    licence, shuffled_work = run_map(tmp_path, name, text, *flags, window=[])["works"]
    assert_agrees_with_plain_transformers(licence["windows"], name, text, 50, 50, 50)
    extracted = "".join(text[offset] for offset in sorted(get_covered_offsets(licence["windows"])))
    assert "FITNESS FOR A PARTICULAR PURPOSE" in extracted
    assert (shuffled_work["greedy_share"], shuffled_work["np_share"]) == (0, 0)
