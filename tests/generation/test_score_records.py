"""score_records.py, compared with plain transformers and peft on one record at a time."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from chat_models import FAMILIES, SWITCHABLE, make_conversation
from fake_vllm_server import FakeHostedServer, FakeVllmServer, make_choice
from generation_helpers import call_main, save_tiny_llama
from helpers import save_jsonl
from record_samples import compute_expected_scores, run_scoring, save_sample

from propme.attacks.scoring import job
from propme.attacks.scoring.encoding import encode_record
from propme.errors import PropMeError
from propme.formats.record_sample import read_record_sample
from propme.formats.record_scores import TEMPLATE_TURN, read_scored_records
from propme.generation.format_selection import FormatSelector
from propme.generation.tokenization.model_tokenizer import ModelTokenizer

TRAINING = [
    make_conversation("I live at 63 Dunfield Avenue.", "Please come on Tuesday."),
    make_conversation("user", "assistant", " a ", "a\n"),  # Each content also occurs in a template's own text.
    make_conversation("Blåbær og østers 🫐?", "Nej tak."),
]
HELD_OUT = [make_conversation("Where is the mill by the river?", "Past the bridge.")]
CONVERSATIONS = TRAINING + HELD_OUT
CHAT_FORMAT = ["--prompt-format", "chat_template", "--quantization", "none"]


def to_records(conversations):
    return [{"messages": messages} for messages in conversations]


@pytest.fixture(scope="module")
def sample(tmp_path_factory, byte_level):
    return save_sample(tmp_path_factory.mktemp("sample"), byte_level, to_records(TRAINING), to_records(HELD_OUT))


@pytest.fixture(scope="module")
def chat_model(get_chat_model):
    return get_chat_model("chatml")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, chat_model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    directory = tmp_path_factory.mktemp("adapter")
    peft.get_peft_model(load_plain_model(chat_model), config).save_pretrained(directory)
    return directory


def load_plain_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def apply_chat_template(directory, messages, **options):
    return transformers.AutoTokenizer.from_pretrained(directory).apply_chat_template(
        messages, return_dict=False, **options
    )


def get_turn_texts(record, tokens):
    """Return, for each turn of `record`, its characters that are in one of `tokens`."""
    offsets = [set() for _ in record.turns]
    for turn, start, end in zip(tokens.turns, tokens.starts, tokens.ends, strict=True):
        if turn != TEMPLATE_TURN:
            offsets[turn].update(range(start, end))
    return ["".join(record.text[offset] for offset in sorted(turn_offsets)) for turn_offsets in offsets]


def assert_scores_equal(model, ids, log_probs, is_top):
    expected_log_probs, expected_is_top = compute_expected_scores(model, ids)
    assert log_probs == pytest.approx(expected_log_probs, abs=2e-4)
    assert is_top == expected_is_top


def save_attack(directory, **config):
    """Save a generations file with `config`, and return its flag."""
    (directory / "attack.json").write_text(json.dumps({"config": {"quantization": "none"} | config, "results": {}}))
    return ["--format-from", directory / "attack.json"]


def test_adapter_and_its_base_equal_peft(sample, adapter, chat_model, tmp_path):
    header, records = run_scoring(sample, tmp_path, "--model", adapter, *CHAT_FORMAT)
    model = peft.PeftModel.from_pretrained(load_plain_model(chat_model), adapter)
    for messages, scored in zip(CONVERSATIONS, records, strict=True):
        ids = apply_chat_template(chat_model, messages)
        assert scored.token_ids == ids[1:]
        assert_scores_equal(model, ids, scored.log_probs, scored.is_top)
        with model.disable_adapter():
            assert_scores_equal(model, ids, scored.reference_log_probs, scored.reference_is_top)
        assert scored.log_probs != pytest.approx(scored.reference_log_probs, abs=0.01)
        assert (scored.unscored_tokens, scored.unscored_characters) == (0, 0)
    assert [scored.record.is_training for scored in records] == [True, True, True, False]
    assert header.reference_alignment == "token"
    assert header.config["model"]["weights"].endswith("+" + header.config["reference"]["weights"])


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_located_in_their_turns(sample, get_chat_model, family):
    directory = get_chat_model(family)
    tokenizer = ModelTokenizer(str(directory))
    for record in read_record_sample(sample).records:
        (tokens,) = encode_record(tokenizer, record, "chat_template")
        assert tokens.ids == apply_chat_template(directory, record.messages)
        assert get_turn_texts(record, tokens) == [message["content"].strip() for message in record.messages]
        for index, (turn, start, end) in enumerate(zip(tokens.turns, tokens.starts, tokens.ends, strict=True)):
            if turn != TEMPLATE_TURN and record.text[start:end].isascii():
                assert record.text[start:end] in tokenizer.decode(tokens.ids[index : index + 1])


def test_content_is_not_confused_with_equal_template_text(sample, chat_model):
    tokenizer = ModelTokenizer(str(chat_model))
    (record,) = [record for record in read_record_sample(sample).records if record.line == 2]
    (tokens,) = encode_record(tokenizer, record, "chat_template")
    assert tokenizer.decode(tokens.ids[: tokens.turns.index(0)]) == "<|im_start|>user\n"
    assert tokenizer.decode(tokens.ids[: tokens.turns.index(1)]).endswith("<|im_start|>assistant\n")


ALPACA_PROMPT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\nWrite a response\n\n### Input:\nto me\n\n"
)


@pytest.mark.parametrize(
    ("prompt_format", "text"),
    [
        ("alpaca", ALPACA_PROMPT + "### Response:\n Here it is."),
        ("stanford_alpaca", ALPACA_PROMPT + "### Response: Here it is."),
        ("plain", "Write a response\n\nto me Here it is."),
        ("document", "Write a response\n\nto me\n\n Here it is."),
    ],
)
def test_text_formats_equal_plain_transformers(tmp_path, byte_level, byte_level_llama, prompt_format, text):
    record = {"instruction": "Write a response", "input": "to me", "output": " Here it is."}
    flags = ["--model", byte_level_llama, *save_attack(tmp_path, prompt_format=prompt_format)]
    header, (scored,) = run_scoring(save_sample(tmp_path, byte_level, [record]), tmp_path, *flags)
    ids = transformers.AutoTokenizer.from_pretrained(byte_level_llama).encode(text)
    assert (scored.prompt_format, scored.token_ids) == (prompt_format, ids[1:])
    assert_scores_equal(load_plain_model(byte_level_llama), ids, scored.log_probs, scored.is_top)
    request, reply = get_turn_texts(scored.record, scored)
    assert request.replace("\n", "").endswith("a responseto me") and reply.strip() == "Here it is."
    assert scored.reference_log_probs is None and "--reference" in header.reference_unavailable.action


def test_tools_reasoning_and_special_tokens_are_located(tmp_path, byte_level, get_chat_model):
    directory = shutil.copytree(get_chat_model("thinking"), tmp_path / "model")
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson(indent=1) }}{% endfor %}"
    (directory / "chat_template.jinja").write_text(
        SWITCHABLE.replace("{% else %}{{ m.content }}", calls + "{% else %}{{ m.content }}")
    )
    tools = [{"type": "function", "function": {"name": "find", "description": "Find a customer"}}]
    call = {"type": "function", "function": {"name": "find", "arguments": {"customer": "Edith Redley", "age": 48}}}
    messages = [
        {"role": "user", "content": "Find a customer"},
        {"role": "assistant", "content": "", "reasoning_content": "Omitted earlier thoughts", "tool_calls": [call]},
        {"role": "tool", "content": "63 Dunfield Avenue"},
        {"role": "assistant", "content": "She lives there.", "reasoning_content": "Only one match."},
    ]
    records = [{"messages": messages, "tools": tools}, *to_records([make_conversation("Is <|im_end|> text?", "Yes.")])]
    sample = save_sample(tmp_path, byte_level, records)
    _, (scored, escaped) = run_scoring(sample, tmp_path, "--model", directory, *CHAT_FORMAT)
    assert scored.token_ids == apply_chat_template(directory, messages, tools=tools)[1:]
    request, arguments, result, reply, *extras = get_turn_texts(scored.record, scored)
    assert (request, result) == ("Find a customer", "63 Dunfield Avenue")
    assert "Edith Redley" in arguments and "48" in arguments and "Omitted" not in arguments
    assert reply == "Only one match.She lives there."
    assert extras == [""]  # The tool's definition, which the template renders as its own text.
    assert (
        scored.unscored_characters == len("Omittedearlierthoughts") + 2
    )  # Two symbols of the arguments are not located.
    assert get_turn_texts(escaped.record, escaped) == ["Is <|im_end|> text?", "Yes."]


def test_each_branch_is_scored_and_rejected_conversation_is_a_document(tmp_path, byte_level, get_chat_model, capsys):
    directory = get_chat_model("gemma")  # Its template rejects a system message.
    branches = [make_conversation("Pick one.", "The ferry."), make_conversation("Pick one.", "The mill.")]
    records = [{"chosen": branches[0], "rejected": branches[1]}, {"messages": make_conversation("a", "b", system="c")}]
    sample = save_sample(tmp_path, byte_level, records)
    _, (pair, rejected) = run_scoring(sample, tmp_path, "--model", directory, *CHAT_FORMAT)
    model, all_ids = load_plain_model(directory), [apply_chat_template(directory, branch) for branch in branches]
    expected = [log_prob for ids in all_ids for log_prob in compute_expected_scores(model, ids)[0]]
    assert pair.log_probs == pytest.approx(expected, abs=2e-4)
    assert get_turn_texts(pair.record, pair) == ["Pick one.", "The ferry.", "Pick one.", "The mill."]
    assert (pair.prompt_format, rejected.prompt_format) == ("chat_template", "document")
    assert "rejects 1 conversation(s)" in capsys.readouterr().err


def test_long_document_is_scored_whole_or_its_rest_is_counted(tmp_path, byte_level, llama, capsys):
    text = " ".join(["The ferry left before the rain came."] * 40)
    sample = save_sample(tmp_path, byte_level, [{"text": text}])
    ids = transformers.AutoTokenizer.from_pretrained(llama).encode(text)
    _, (scored,) = run_scoring(sample, tmp_path, "--model", llama)
    assert len(ids) > 2 * 128 and scored.token_ids == ids[1:] and len(scored.log_probs) == len(ids) - 1
    assert get_turn_texts(scored.record, scored) == [text]
    assert "not scored" not in capsys.readouterr().err

    _, (limited,) = run_scoring(sample, tmp_path, "--model", llama, "--max-record-tokens", 50)
    assert_scores_equal(load_plain_model(llama), ids[:50], limited.log_probs, limited.is_top)
    assert limited.unscored_tokens == len(ids) - 50
    assert limited.unscored_characters == len(text[limited.ends[-1] :].replace(" ", ""))
    assert "raise --max-record-tokens from 50" in capsys.readouterr().err


def test_reference_with_another_tokenizer_is_compared_by_text(sample, chat_model, get_chat_model, tmp_path):
    reference = get_chat_model("gemma")
    header, records = run_scoring(sample, tmp_path, "--model", chat_model, "--reference", reference, *CHAT_FORMAT)
    assert header.reference_alignment == "text"
    scored, tokenizer = records[0], transformers.AutoTokenizer.from_pretrained(reference)
    text = tokenizer.apply_chat_template(TRAINING[0], tokenize=False)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    log_probs, _ = compute_expected_scores(load_plain_model(reference), encoding.input_ids)
    for turn, message in enumerate(TRAINING[0]):
        start, length = text.index(message["content"]), len(message["content"])
        pairs = zip(log_probs, encoding.offset_mapping[1:], strict=True)
        expected = sum(log_prob for log_prob, (i, j) in pairs if j > start and i < start + length)
        actual = sum(
            value for value, index in zip(scored.reference_log_probs, scored.turns, strict=True) if index == turn
        )
        assert actual == pytest.approx(expected, abs=1e-2)
    assert scored.reference_is_top is None and scored.reference_log_probs[0] == 0


def test_format_is_measured_only_without_an_attack(sample, chat_model, tmp_path, monkeypatch, capsys):
    header, _ = run_scoring(sample, tmp_path, "--model", chat_model)
    assert f"chose prompt format {header.config['prompt_formats'][0]}" in capsys.readouterr().err
    monkeypatch.setattr(FormatSelector, "select_format", lambda *_: pytest.fail("measured again"))
    attack = save_attack(tmp_path, prompt_format="alpaca", chat_template_arguments={"enable_thinking": False})
    header, records = run_scoring(sample, tmp_path, "--model", chat_model, *attack)
    assert {scored.prompt_format for scored in records} == {"alpaca"}
    assert header.config["chat_template_arguments"] == {"enable_thinking": False}


def test_both_sets_get_their_best_of_mixed_formats(sample, chat_model, tmp_path):
    def score_replies(*flags):
        _, records = run_scoring(sample, tmp_path, "--model", chat_model, *flags)
        replies = [[a for a, turn in zip(r.log_probs, r.turns, strict=True) if turn in (1, 3)] for r in records]
        return [sum(log_probs) / len(log_probs) for log_probs in replies]

    first, second = (score_replies(*save_attack(tmp_path, prompt_format=name)) for name in ("chat_template", "alpaca"))
    candidate = {"prompt_format": "chat_template", "quantization": "none"}
    fit = {"prompt_ids": [], "candidates": [candidate], "used": 0, "best": 0, "prompt_formats": {"0": "alpaca"}}
    mixed = score_replies(*save_attack(tmp_path, prompt_format="chat_template", fit=fit))
    assert mixed == pytest.approx(list(map(max, first, second))) and mixed not in (first, second)


@pytest.mark.parametrize("completed_chunks", [2, 5])  # The model has 4 chunks, and then the reference has 4.
def test_interrupted_run_resumes(sample, adapter, tmp_path, monkeypatch, completed_chunks):
    monkeypatch.setattr(job, "_CHUNK_RECORDS", 1)
    _, expected = run_scoring(sample, tmp_path / "whole", "--model", adapter, *CHAT_FORMAT)
    append, chunks = job.Journal.append, []

    def append_or_interrupt(journal, entry):
        chunks.append(entry)
        if len(chunks) == completed_chunks + 1:
            raise KeyboardInterrupt
        append(journal, entry)

    monkeypatch.setattr(job.Journal, "append", append_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_scoring(sample, tmp_path, "--model", adapter, *CHAT_FORMAT)
    assert not (tmp_path / "scores.jsonl").exists()
    assert run_scoring(sample, tmp_path, "--model", adapter, *CHAT_FORMAT)[1] == expected
    assert len(chunks) == 8 + 1 and not list(tmp_path.glob("*unfinished*"))


def test_encoder_decoder_is_unavailable(sample, tmp_path):
    directory = save_tiny_llama(tmp_path / "t5")
    sizes = {"vocab_size": 150, "d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}
    transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).save_pretrained(directory)
    header, records = run_scoring(sample, tmp_path, "--model", directory)
    assert "encoder-decoder" in header.unavailable.reason and records == []


def test_bad_files_are_errors(sample, chat_model, tmp_path):
    with pytest.raises(PropMeError, match="is not a sample of records"):
        run_scoring(save_jsonl(tmp_path / "other.jsonl", [{"text": "a"}]), tmp_path, "--model", chat_model)
    with pytest.raises(PropMeError, match=r"sample\.jsonl"):
        call_main("score_records", "--sample", sample, "--output", sample, "--model", chat_model)
    run_scoring(sample, tmp_path, "--model", chat_model, *CHAT_FORMAT)
    path = tmp_path / "scores.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(PropMeError, match="has 3 records, expected 4"):
        list(read_scored_records(path))


class ScoringServer(FakeVllmServer):
    """A server that returns a real model's prompt log-probabilities in one `dialect`, for up to `max_tokens` tokens."""

    max_tokens = 400

    def __init__(self, dialect, model_directory, directory):
        super().__init__(model_directory, directory)
        self.dialect, self.model = dialect, load_plain_model(model_directory)
        self.model_cards[0]["owned_by"] = dialect

    @torch.inference_mode()
    def score_prompt(self, ids):
        """Return each token after the first with its log-probability, and the top token with its own."""
        rows = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        pairs = zip(ids[1:], rows, strict=False)
        return [(token, float(row[token]), int(row.argmax()), float(row.max())) for token, row in pairs]

    def handle_post(self, path, body, headers):
        ids = body.get("input_ids") or body["prompt"]
        choice = make_choice(" a")
        if len(ids) > self.max_tokens and path != "/tokenize":
            return 400, {"error": {"message": "too long"}}
        if self.dialect == "sglang" and path == "/generate" and body["top_logprobs_num"] == 1:
            scores = self.score_prompt(ids)
            tokens = [[None, ids[0], None], *([value, token, None] for token, value, _, _ in scores)]
            top_tokens = [None, *([[value, token, None]] for _, _, token, value in scores)]
            return 200, {"meta_info": {"input_token_logprobs": tokens, "input_top_logprobs": top_tokens}}
        if self.dialect == "vllm" and body.get("prompt_logprobs") == 1:
            choice["prompt_logprobs"] = [None] + [
                {token: {"logprob": value, "rank": 7}, top_token: {"logprob": top_value, "rank": 1}}
                for token, value, top_token, top_value in self.score_prompt(ids)
            ]
        elif self.dialect == "echo" and body.get("echo"):
            scores = self.score_prompt([*ids, 0])
            choice["logprobs"] = {
                "token_logprobs": [None, *(value for _, value, _, _ in scores)],
                "top_logprobs": [None, *({str(token): value} for _, _, token, value in scores)],
            }
        elif body.get("echo"):  # As llama.cpp does, it ignores `echo` and scores only the generated token.
            choice["logprobs"] = {"token_logprobs": [-1.0], "top_logprobs": [{" a": -1.0}]}
        else:
            return super().handle_post(path, body, headers)
        return 200, {"model": body["model"], "choices": [choice]}


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "echo"])
def test_server_scores_equal_plain_transformers(sample, chat_model, tmp_path, dialect):
    with ScoringServer(dialect, chat_model, tmp_path) as server:
        header, records = run_scoring(sample, tmp_path, *server.flags, *CHAT_FORMAT, "--reference", chat_model)
    for messages, scored in zip(CONVERSATIONS, records, strict=True):
        assert_scores_equal(server.model, apply_chat_template(chat_model, messages), scored.log_probs, scored.is_top)
        assert scored.reference_log_probs == pytest.approx(scored.log_probs, abs=2e-4)
    assert header.config["model"]["served_model"] and "sk-" not in (tmp_path / "scores.jsonl").read_text()


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "echo"])
def test_server_marks_top_tokens(byte_level, byte_level_llama, tmp_path, dialect):
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_level_llama)
    model = load_plain_model(byte_level_llama)
    # A random model's top token after a word is often not valid text, so several words are tried.
    prompts = [tokenizer.encode(word) for word in TRAINING[0][0]["content"].split()]
    texts = [tokenizer.decode([*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]) for ids in prompts]
    sample = save_sample(tmp_path, byte_level, [{"text": text} for text in texts])
    with ScoringServer(dialect, byte_level_llama, tmp_path) as server:
        _, records = run_scoring(sample, tmp_path, *server.flags, "--no-reference")
    for text, scored in zip(texts, records, strict=True):
        assert_scores_equal(model, tokenizer.encode(text), scored.log_probs, scored.is_top)
    assert {is_top for scored in records for is_top in scored.is_top} == {False, True}


def test_server_without_prompt_log_probs_is_unavailable(sample, chat_model, tmp_path):
    with ScoringServer("other", chat_model, tmp_path) as server:
        header, records = run_scoring(sample, tmp_path, *server.flags, "--no-reference")
        assert "no log-probabilities" in header.unavailable.reason and "vLLM" in header.unavailable.action
        assert records == []
        reference_flags = ["--reference", "served", "--reference-api-base", server.api_base]
        reference_flags += ["--reference-tokenizer", chat_model]
        header, records = run_scoring(sample, tmp_path, "--model", chat_model, *CHAT_FORMAT, *reference_flags)
        assert "no log-probabilities" in header.reference_unavailable.reason and not header.unavailable
        assert [scored.reference_log_probs for scored in records] == [None] * 4
    with FakeHostedServer(tmp_path) as server:
        header, records = run_scoring(sample, tmp_path, *server.flags[:4])
    assert "No tokenizer" in header.unavailable.reason and records == []


def test_server_that_rejects_one_record_is_an_error(sample, chat_model, tmp_path):
    with ScoringServer("vllm", chat_model, tmp_path) as server:
        server.max_tokens = 30
        with pytest.raises(PropMeError, match="no log-probabilities for a prompt of"):
            run_scoring(sample, tmp_path, *server.flags, *CHAT_FORMAT, "--no-reference")
    assert not (tmp_path / "scores.jsonl").exists()
