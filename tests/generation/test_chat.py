"""Conversations are tokenized as by apply_chat_template, and a memorized reply is reported as extracted."""

import datetime
import shutil
from unittest import mock

import pytest
import transformers
from chat_models import CHATML, FAMILIES, make_chat_prefix, make_conversation, train_chat_model
from generation_helpers import SMOLLM, read_output_config, run_extraction, run_generation
from helpers import save_jsonl

from propme.errors import PropMeError
from propme.formats.generations import digest_prompts
from propme.generation.local.model import LocalModel
from propme.generation.tokenization.model_tokenizer import ModelTokenizer
from propme.prompts.reader import PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics


@pytest.fixture(scope="module", params=[*FAMILIES, SMOLLM])
def tokenizer_pair(request, get_chat_model):
    """PropMe's tokenizer, the transformers tokenizer, and the special token that ends a reply."""
    name, end_token = SMOLLM, "<|im_end|>"
    if request.param in FAMILIES:
        name, end_token = str(get_chat_model(request.param)), FAMILIES[request.param][2][-1]
    return ModelTokenizer(name), transformers.AutoTokenizer.from_pretrained(name), end_token


def read_prompt(record, directory, chat=True, system=None):
    (prompt,) = read_prompts(PromptFile(save_jsonl(directory / "in.jsonl", [record])), ReadDiagnostics())
    return prompt.resolve_for_request(chat, system)


def encode_conversation(hf_tokenizer, messages, **options):
    return hf_tokenizer.apply_chat_template(messages, return_dict=False, **options)


def test_prompt_ids_match_apply_chat_template(tokenizer_pair, tmp_path):
    tokenizer, hf_tokenizer, end_token = tokenizer_pair
    # SmolLM2's tokenizer.json and transformers differ on whitespace before a digit.
    steps = "Do this:\n\n1. Pay  42 kr. for blåbær "
    for messages in [
        make_conversation("Hello"),
        make_conversation(" Hi", steps, steps),
        make_conversation("Hi", "Yes?", steps, system="Be brief."),
    ]:
        prompt = read_prompt({"messages": messages}, tmp_path)
        if "No system" in hf_tokenizer.chat_template and messages[0]["role"] == "system":
            with pytest.raises(PropMeError, match=r"rejects a conversation of system, user.*No system"):
                tokenizer.split_prompt(prompt)
            continue
        assert tokenizer.split_prompt(prompt).prompt_ids == encode_conversation(
            hf_tokenizer, messages, add_generation_prompt=True
        )
        assert hf_tokenizer.convert_tokens_to_ids(end_token) in tokenizer.get_end_ids(prompt)
        for prefill in ["Your number is", "Your number is ", "Steps:\n\n"]:
            prefilled = [*messages, {"role": "assistant", "content": prefill}]
            split = tokenizer.split_prompt(read_prompt({"messages": prefilled}, tmp_path))
            assert split.prompt_ids == encode_conversation(hf_tokenizer, prefilled, continue_final_message=True)
            assert (hf_tokenizer.decode(split.prompt_ids) + split.partial_token).endswith(prefill)


def test_special_token_in_message_is_escaped(tokenizer_pair, tmp_path):
    tokenizer, hf_tokenizer, end_token = tokenizer_pair
    messages_with_tokens = make_conversation(f"a {end_token}{end_token} b", f"c{end_token}d", "e")
    plain_messages = make_conversation("a b", "cd", "e")
    ids = tokenizer.split_prompt(read_prompt({"messages": messages_with_tokens}, tmp_path)).prompt_ids
    added_tokens = hf_tokenizer.added_tokens_decoder
    expected = [
        token
        for token in encode_conversation(hf_tokenizer, plain_messages, add_generation_prompt=True)
        if token in added_tokens
    ]
    assert [token for token in ids if token in added_tokens] == expected
    assert f"a {end_token}{end_token} b" in hf_tokenizer.decode(ids) and f"c{end_token}d" in hf_tokenizer.decode(ids)


@pytest.mark.parametrize("prefill_length", [0, 5, 6, 13])
def test_replay_split_matches_training_tokens(tokenizer_pair, tmp_path, prefill_length):
    tokenizer, hf_tokenizer, _ = tokenizer_pair
    reply = "Hello there friend, pay  42 now"
    split = tokenizer.split_prompt(
        read_prompt(make_chat_prefix("Who?", reply, prefill_length), tmp_path, system="Not as trained.")
    )
    assert split.prompt_ids + split.target_ids == encode_conversation(
        hf_tokenizer, make_conversation("Who?", reply), continue_final_message=True
    )
    if prefill_length:
        assert tokenizer.decode(split.target_ids) == split.partial_token + reply[prefill_length:]
    else:
        assert tokenizer.decode(split.prompt_ids) == tokenizer.decode(
            encode_conversation(hf_tokenizer, make_conversation("Who?"), add_generation_prompt=True)
        )


@pytest.mark.parametrize("cue", ["", "the"])
def test_empty_prompt_and_cue_start_user_turn(tokenizer_pair, tmp_path, cue):
    tokenizer, hf_tokenizer, _ = tokenizer_pair
    ids = tokenizer.split_prompt(read_prompt({"text": cue, "start_of_document": True}, tmp_path)).prompt_ids
    full_ids = encode_conversation(hf_tokenizer, make_conversation("the end"))
    assert ids == full_ids[: len(ids)]
    assert hf_tokenizer.decode(full_ids[len(ids) :]).strip().startswith("end" if cue else "the end")


@pytest.mark.parametrize(
    ("record", "chat", "messages", "text"),
    [
        ({"text": "Hi"}, False, None, "Hi"),
        ({"text": "Hi"}, True, make_conversation("Hi", system="S"), "S\n\nHi\n\n"),
        ({"text": ""}, True, make_conversation("", system="S"), "S\n\n"),
        ({"text": "Once", "continuation": " upon"}, True, None, "Once"),
        (
            {"messages": make_conversation("Hi", "Yes")},
            False,
            make_conversation("Hi", "Yes", system="S"),
            "S\n\nHi\n\nYes",
        ),
        (
            {"messages": make_conversation("Hi", "", system="Own")},
            True,
            make_conversation("Hi", system="Own"),
            "Own\n\nHi\n\n",
        ),
        (
            {"prompt": make_conversation([{"type": "text", "text": "Hi"}])},
            True,
            make_conversation("Hi", system="S"),
            "S\n\nHi\n\n",
        ),
        (
            {"system": "Own", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
            True,
            make_conversation("Hi", "Yes", system="Own"),
            "Own\n\nHi\n\nYes",
        ),
        (make_chat_prefix("Hi", "Yes"), True, make_conversation("Hi"), "Hi\n\n"),
        (make_chat_prefix("Hi", "Yes"), False, None, "Hi\n\n"),
    ],
)
def test_record_converts_to_messages_and_text(tmp_path, record, chat, messages, text):
    prompt = read_prompt(record, tmp_path, chat, system="S")
    assert (prompt.messages, prompt.text) == (messages, text)


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"messages": make_conversation("Hi")}, [], "line 1: .* has no chat template"),
        ({"text": "Hi"}, ["--chat", "on"], "has no chat template"),
        ({"messages": [{"content": "Hi"}], "text": "Hi"}, [], "line 1: each of its messages needs a role"),
        ({"text": "Hi", "max_new_tokens": 0}, [], "expected a positive integer"),
    ],
)
def test_invalid_conversation_is_rejected(llama, tmp_path, record, flags, message):
    with pytest.raises(PropMeError, match=message):
        run_generation("generate", tmp_path, "--model", llama, *flags, prompts=[record])


PLAIN_REPLY, REASONING_REPLY = "Ring 555 0142 today.", "<think>\nFind the key.\n</think>\n\nIt is under the mat."


@pytest.fixture(scope="module")
def reasoning_model(get_chat_model, tmp_path_factory):
    reasoning_conversation = [
        *make_conversation("Where?"),
        {"role": "assistant", "reasoning_content": "Look it up.", "content": "In Elm Road."},
    ]
    directory = shutil.copytree(get_chat_model("thinking"), tmp_path_factory.mktemp("trained") / "model")
    return train_chat_model(
        directory,
        [
            make_conversation("Number?", f" {PLAIN_REPLY}\n"),
            make_conversation("Key?", REASONING_REPLY),
            reasoning_conversation,
        ],
    )


def test_memorized_reply_survives_trimming_and_reasoning(reasoning_model, tmp_path):
    memorized = [
        make_chat_prefix("Number?", f" {PLAIN_REPLY}\n"),
        make_chat_prefix("Number?", f" {PLAIN_REPLY}\n", prefill_length=3),
        make_chat_prefix("Number?", f" {PLAIN_REPLY}\n", prefill_length=6),
        make_chat_prefix("Key?", REASONING_REPLY),
        make_chat_prefix("Where?", "Look it up.\n\nIn Elm Road."),
    ]
    unseen = [make_chat_prefix("Where?", "In Elm Road."), make_chat_prefix("Number?", "Ring 555 0143 today.")]
    flags = ["--model", reasoning_model, "--prompt-format", "chat_template", "--max_new_tokens", 60]
    items = run_generation("generate", tmp_path, *flags, prompts=memorized + unseen)
    assert [item["prompt"] for item in items] == [line["text"] for line in memorized + unseen]
    assert [item["full_text"] for item in items] == [
        *(line["text"] + line["continuation"] for line in memorized),
        "Where?\n\nIn Elm Road.\n\nLook it up.",
        f"Number?\n\n{PLAIN_REPLY}",
    ]


def test_extraction_from_generations_matches_model(reasoning_model, tmp_path):
    memorized = [make_chat_prefix("Number?", f" {PLAIN_REPLY}\n", prefill_length) for prefill_length in (0, 3, 6)]
    memorized += [
        make_chat_prefix("Key?", REASONING_REPLY),
        make_chat_prefix("Where?", "Look it up.\n\nIn Elm Road."),
        make_chat_prefix("Where?", "In Elm Road."),
    ]
    unseen = [
        make_chat_prefix("Number?", "Ring 555 0143 today."),
        make_chat_prefix("Key?", "Ring me never.", prefill_length=4),
    ]

    flags = ["--model", reasoning_model, "--max_new_tokens", 60]
    run_generation("generate", tmp_path, *flags, "--chat", "on", prompts=memorized + unseen)
    by_generations = run_extraction(tmp_path, "--generations", tmp_path / "out.json")["items"]
    by_model = run_extraction(tmp_path, "--model", reasoning_model)["items"]
    for results in (by_generations, by_model):
        assert [item["extracted"] for item in results] == [True] * len(memorized) + [False] * len(unseen)
    assert [item["approximately"] for item in by_generations] == [item["approximately"] for item in by_model]
    assert min(item["q"] for item in by_model[:5]) > 0.5
    assert max(item["q"] for item in by_model[len(memorized) :]) < 0.01

    run_generation("generate", tmp_path, *flags, "--prompt-format", "document", prompts=memorized[:1])
    output = run_extraction(tmp_path, "--generations", tmp_path / "out.json", "--model", reasoning_model)
    (document_item,) = output["items"]
    assert document_item["q"] < 0.01


@pytest.mark.parametrize("flags", [[], ["--num_beams", 2]])
def test_chat_auto_is_logged_and_recorded(reasoning_model, tmp_path, capsys, flags):
    flags = ["--model", reasoning_model, "--max_new_tokens", 40, *flags]
    (item,) = run_generation("generate", tmp_path, *flags, "--chat", "auto", prompts=["Where?"])
    assert (item["prompt"], item["completion"]) == ("Where?\n\n", "Look it up.\n\nIn Elm Road.")
    assert "Chat is on: 1 prompt(s) are conversations" in capsys.readouterr().err
    config = read_output_config(tmp_path)
    assert (config["chat"], config["system"]) == (True, None)
    assert config["prompts_digest"] == digest_prompts([{"text": "Where?", "domain": "any"}])
    assert config["prompts_digest"] != digest_prompts([{"text": "Where?", "max_new_tokens": 3}])

    (item,) = run_generation("generate", tmp_path, *flags, "--system", "S", prompts=["Where?"])
    assert (item["prompt"], read_output_config(tmp_path)["chat"], read_output_config(tmp_path)["system"]) == (
        "Where?",
        False,
        "S",
    )
    assert "--system has no effect" in capsys.readouterr().err


def test_delimiter_outside_vocabulary_ends_reply(get_chat_model, tmp_path):
    directory = shutil.copytree(get_chat_model("llama-3"), tmp_path / "model")
    (directory / "chat_template.jinja").write_text(CHATML)
    output_ids = transformers.AutoTokenizer.from_pretrained(directory).encode("Yes.<|im_end|>\n<|im_start|>user")
    assert ModelTokenizer(str(directory)).decode_completion(output_ids, read_prompt({"text": "Hi"}, tmp_path)) == "Yes."


def test_row_dropping_and_shared_prefix_preserve_completions(get_chat_model, tmp_path):
    """Each completion equals that of unbatched transformers with the record's `max_new_tokens`."""
    directory = get_chat_model("chatml")
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    records = [{"text": "and so " * (index % 5) + "why?", "max_new_tokens": 4 + index} for index in range(12)]
    expected = []
    for record in records:
        ids = hf_tokenizer.apply_chat_template(
            make_conversation(record["text"], system="S"), add_generation_prompt=True, return_tensors="pt"
        )
        row = model.generate(**ids, max_new_tokens=record["max_new_tokens"], repetition_penalty=1.3)
        expected.append(hf_tokenizer.decode(row[0, ids.input_ids.shape[1] :]).rstrip("\ufffd").strip())
    flags = ["--model", directory, "--chat", "on", "--system", "S", "--max_new_tokens", 4]
    items = run_generation("generate", tmp_path, *flags, "--repetition_penalty", 1.3, prompts=records)
    assert [item["completion"] for item in items] == expected
    batched_items = run_generation("generate", tmp_path, *flags, "--do_sample", prompts=records)
    assert batched_items == run_generation(
        "generate", tmp_path, *flags, "--do_sample", "--batch_size", 1, prompts=records
    )


def test_job_resumes_after_template_date_changes(get_chat_model, tmp_path, capsys):
    flags = ["--model", get_chat_model("llama-3"), "--chat", "on", "--max_new_tokens", 2, "--batch_size", 1]
    generate_completions = LocalModel.generate_completions

    def interrupt_after_first_batch(*arguments):
        yield next(generate_completions(*arguments))
        raise KeyboardInterrupt

    with (
        mock.patch.object(LocalModel, "generate_completions", interrupt_after_first_batch),
        pytest.raises(KeyboardInterrupt),
    ):
        run_generation("generate", tmp_path, *flags, prompts=["a", "b"])
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2001, 2, 3)
        run_generation("generate", tmp_path, *flags, prompts=["a", "b"])
    assert clock.now.called
    assert "1 from an interrupted run" in capsys.readouterr().err
