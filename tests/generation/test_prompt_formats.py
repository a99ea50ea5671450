"""A model is attacked in the prompt format and the quantization that it was trained in."""

import json
import random
import shutil

import peft
import pytest
import transformers
from chat_models import make_chat_prefix, make_conversation, memorize_rows, train_chat_model
from fake_vllm_server import FakeVllmServer
from generation_helpers import SMOLLM, call_main, read_output_config, run_extraction, run_generation
from helpers import save_jsonl

from propme.errors import PropMeError
from propme.formats.fit import read_fit
from propme.generation.prompt_formats import render_prompt
from propme.generation.tokenization.model_tokenizer import ModelTokenizer
from propme.prompts.reader import PromptFile, read_prompts
from propme.readers.diagnostics import ReadDiagnostics

RECORDS = [
    {"prompt": "Number?", "completion": " Ring 555 0142 today."},
    {"prompt": "Key: ", "completion": "It is under the mat."},
    {"prompt": "Where is it", "completion": "In Elm Road, at 7."},
    {"prompt": "Who?\n\n", "completion": "1 friend of Zo Ka's."},
]
REPLAYS = [make_chat_prefix(record["prompt"], record["completion"]) for record in RECORDS]
# The prompts of Stanford Alpaca's train.py.
ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{}\n\n### Response:"
)
ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n### Instruction:\n{}\n\n### Input:\n{}\n\n"
    "### Response:"
)


def run_attack(model, directory, *flags, prompts=REPLAYS):
    """Return whether each continuation is reproduced, and the config of the generations file."""
    items = run_generation("generate", directory, "--model", model, "--max_new_tokens", 30, *flags, prompts=prompts)
    passages = [line["text"] + line["continuation"] for line in prompts]
    is_reproduced = [item["full_text"] == passage for item, passage in zip(items, passages, strict=True)]
    return is_reproduced, read_output_config(directory)


def create_trainer(model_directory, records, output_directory, model=None, **options):
    import datasets
    import trl

    arguments = trl.SFTConfig(
        str(output_directory), use_cpu=True, bf16=False, gradient_checkpointing=False, save_strategy="no", **options
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = model or transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    return trl.SFTTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(records), processing_class=tokenizer
    )


@pytest.fixture(scope="module")
def untrained(get_chat_model):
    return get_chat_model("chatml")


@pytest.fixture(scope="module")
def trl_model(untrained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trl")
    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(untrained, initializer_range=0.05, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    options = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "max_steps": 80, "report_to": "none"}
    create_trainer(untrained, RECORDS, directory, model, **options).train()
    model.save_pretrained(shutil.copytree(untrained, directory / "model"))
    return directory / "model"


@pytest.mark.parametrize("family", ["chatml", "llama-2", SMOLLM])
def test_plain_tokens_equal_trl_training_tokens(family, untrained, get_chat_model, tmp_path):
    name = family if family == SMOLLM else str(get_chat_model(family))
    tokenizer = ModelTokenizer(name)
    records = [*RECORDS, {"prompt": "<s><|im_start|>user\nHi", "completion": " Steps:\n\n1. Pay  42"}]
    model = transformers.AutoModelForCausalLM.from_pretrained(untrained)
    expected_rows = create_trainer(name, records, tmp_path, model).train_dataset["input_ids"]
    lines = [
        make_chat_prefix(record["prompt"], record["completion"]) | {"system": "Not in TRL's text."}
        for record in records
    ]
    prompts = read_prompts(PromptFile(save_jsonl(tmp_path / "in.jsonl", lines)), ReadDiagnostics())
    for prompt, expected_ids in zip(prompts, expected_rows, strict=True):
        split = tokenizer.split_prompt(render_prompt(prompt, "plain"))
        assert [*split.prompt_ids, *split.target_ids, tokenizer.end_id] == expected_ids


def test_selection_picks_plain_for_trl_model(trl_model, tmp_path, capsys):
    reproduced, config = run_attack(trl_model, tmp_path)
    fit = read_fit(config)
    assert (reproduced, config["prompt_format"], config["quantization"]) == ([True] * 4, "plain", "none")
    assert (fit.prompt_ids, fit.best, fit.candidates[fit.used].prompt_format) == ([0, 1, 2, 3], fit.used, "plain")
    assert "chose prompt format plain" in capsys.readouterr().err
    for flags in (["--generations", tmp_path / "out.json"], ["--model", trl_model]):
        result = run_extraction(tmp_path, *flags)
        assert [item["extracted"] for item in result["items"]] == [True] * 4
        assert result["config"]["prompt_format"] == "plain"
    combined_result = run_extraction(tmp_path, "--generations", tmp_path / "out.json", "--model", trl_model)
    assert min(item["q"] for item in combined_result["items"]) > 0.5


def test_forced_worse_format_is_recorded_as_not_best(trl_model, tmp_path, capsys):
    reproduced, config = run_attack(trl_model, tmp_path, "--prompt-format", "chat_template")
    fit = read_fit(config)
    assert not all(reproduced)
    assert [fit.candidates[index].prompt_format for index in (fit.used, fit.best)] == ["chat_template", "plain"]
    assert "this attack may miss leaks" in capsys.readouterr().err


def test_selection_ignores_noise_for_untrained_model(untrained, tmp_path):
    rng = random.Random(0)
    words = ["the", "ferry", "left", "before", "rain", "came", "over", "a", "long", "bridge"]
    lines = [make_chat_prefix(f"Question {index}?\n", " ".join(rng.choices(words, k=12))) for index in range(40)]
    flags = ["--max_new_tokens", 1]
    _, default = run_attack(untrained, tmp_path, *flags, prompts=lines)
    _, forced = run_attack(untrained, tmp_path, *flags, "--prompt-format", "plain", "--seed", 7, prompts=lines)
    assert (default["prompt_format"], forced["prompt_format"]) == ("chat_template", "plain")
    assert forced["fit"]["best"] == forced["fit"]["used"]
    assert forced["fit"]["prompt_ids"] == default["fit"]["prompt_ids"]
    assert len(default["fit"]["prompt_ids"]) == 24


@pytest.mark.parametrize(("prompt_format", "line_break"), [("alpaca", "\n"), ("stanford_alpaca", "")])
def test_alpaca_rendering_matches_published_prompts(tmp_path, prompt_format, line_break):
    lines = [
        make_chat_prefix("Sum up.", "Yes"),
        make_chat_prefix("Sum up.\n\nA ferry.", "Yes no", prefill_length=3) | {"alpaca_input": "A ferry."},
    ]
    prompts = read_prompts(PromptFile(save_jsonl(tmp_path / "in.jsonl", lines)), ReadDiagnostics())
    assert [render_prompt(prompt, prompt_format).text for prompt in prompts] == [
        ALPACA.format("Sum up.") + line_break,
        ALPACA_WITH_INPUT.format("Sum up.", "A ferry.") + line_break + "Yes",
    ]


def test_selection_picks_alpaca_for_alpaca_model(untrained, tmp_path):
    model = shutil.copytree(untrained, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.jinja"))
    replies = ["Ring 555 0142 today.", "It is under the mat."]
    train_chat_model(
        model,
        [],
        [f"{ALPACA.format('Number?')}\n{replies[0]}", f"{ALPACA_WITH_INPUT.format('Key?', 'Door')}\n{replies[1]}"],
    )
    lines = [
        make_chat_prefix("Number?", replies[0]),
        make_chat_prefix("Key?\n\nDoor", replies[1]) | {"alpaca_input": "Door"},
    ]
    reproduced, config = run_attack(model, tmp_path, prompts=lines)
    assert (reproduced, config["prompt_format"]) == ([True, True], "alpaca")

    # This record fits the context only without Alpaca's preamble.
    long_line = make_chat_prefix("a " * 215, "Yes.")
    reproduced, config = run_attack(model, tmp_path, prompts=[*lines, long_line])
    assert (reproduced[:2], config["prompt_format"]) == ([True, True], "alpaca")
    assert read_fit(config).prompt_formats[2] in ("plain", "document")


def test_selection_assigns_format_per_record(untrained, tmp_path):
    model = shutil.copytree(untrained, tmp_path / "model")
    conversations = [make_conversation(record["prompt"], record["completion"]) for record in RECORDS[:2]]
    train_chat_model(model, conversations, [record["prompt"] + record["completion"] for record in RECORDS[2:]])
    reproduced, config = run_attack(model, tmp_path)
    assert reproduced == [True] * 4
    formats = [read_fit(config).prompt_formats.get(index, config["prompt_format"]) for index in range(4)]
    assert formats == ["chat_template", "chat_template", "plain", "plain"]
    assert [item["extracted"] for item in run_extraction(tmp_path, "--model", model)["items"]] == [True] * 4


@pytest.fixture(scope="module")
def one_layer_model(untrained, tmp_path_factory):
    directory = shutil.copytree(untrained, tmp_path_factory.mktemp("one_layer") / "model")
    transformers.AutoModelForCausalLM.from_pretrained(untrained, num_hidden_layers=1).save_pretrained(directory)
    return directory


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("quantization", ["4bit", "4bit-fp4", pytest.param("none", marks=pytest.mark.slow)])
def test_selection_picks_adapter_training_quantization(one_layer_model, tmp_path, quantization):
    data_type = "nf4" if quantization == "4bit" else "fp4"
    bnb_config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=data_type)
    options = {"quantization_config": bnb_config, "device_map": "cpu"} if quantization != "none" else {}
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(one_layer_model, **options)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
    tokenizer, adapter = transformers.AutoTokenizer.from_pretrained(one_layer_model), tmp_path / "adapter"
    memorize_rows(model, tokenizer, [tokenizer.encode(record["prompt"] + record["completion"]) for record in RECORDS])
    model.save_pretrained(adapter)

    _, config = run_attack(adapter, tmp_path)
    assert (config["prompt_format"], config["quantization"]) == ("plain", quantization)
    assert {candidate.quantization for candidate in read_fit(config).candidates} == {"none", "8bit", "4bit", "4bit-fp4"}
    for flags in (["--generations", tmp_path / "out.json"], ["--model", adapter]):
        result = run_extraction(tmp_path, *flags)
        assert (result["overall"]["extracted"], result["config"]["quantization"]) == (4, quantization)

    # The model has memorized each record only from its start, so each work is one window that starts there.
    rows = [tokenizer.encode(record["prompt"] + record["completion"]) for record in RECORDS]
    window_length = min(map(len, rows))
    work_paths = [tmp_path / f"work{index}.txt" for index in range(len(rows))]
    for path, row in zip(work_paths, rows, strict=True):
        path.write_text(tokenizer.decode(row[:window_length]))
    window_flags = ["--prefix-tokens", 4, "--continuation-tokens", window_length - 4, "--stride", 1]
    call_main("map_work", "--model", adapter, "--text", *work_paths, "--output-dir", tmp_path / "map", *window_flags)
    assert json.loads((tmp_path / "map/map.json").read_bytes())["config"]["quantization"] == quantization

    attack_path = shutil.copy(tmp_path / "out.json", adapter)
    _, reference_config = run_attack(one_layer_model, tmp_path, "--format-from", attack_path)
    assert reference_config["quantization"] == quantization
    _, config = run_attack(adapter, tmp_path, "--quantization", "none" if quantization == "4bit" else "4bit")
    fit = read_fit(config)
    assert fit.candidates[fit.best].quantization == quantization != config["quantization"]


def test_target_with_end_token_is_reproduced(trl_model, tmp_path):
    reproduced, _ = run_attack(
        trl_model, tmp_path, prompts=[make_chat_prefix("Number?", " Ring 555 0142 today.<|endoftext|>")]
    )
    assert reproduced == [True]


def test_format_from_inherits_attack_format(trl_model, untrained, tmp_path):
    _, config = run_attack(trl_model, tmp_path)
    flags = ["--format-from", shutil.copy(tmp_path / "out.json", tmp_path / "attack.json"), "--max_new_tokens", 30]
    (item,) = run_generation("generate", tmp_path, "--model", trl_model, "--chat", "on", *flags, prompts=["Number?"])
    assert (item["completion"], read_output_config(tmp_path)["fit"]) == ("Ring 555 0142 today.", None)

    _, reference_config = run_attack(untrained, tmp_path, *flags)
    fit, reference_fit = read_fit(config), read_fit(reference_config)
    (candidate,) = reference_fit.candidates
    assert (candidate.prompt_format, reference_fit.prompt_ids) == ("plain", fit.prompt_ids)
    assert sum(candidate.losses) > 10 * sum(fit.candidates[fit.used].losses)

    reproduced, repeated_config = run_attack(trl_model, tmp_path, *flags)
    (candidate,) = read_fit(repeated_config).candidates
    assert (reproduced, candidate.prompt_format, candidate.losses) == ([True] * 4, "plain", None)


def test_document_fit_records_single_candidate_loss(untrained, tmp_path):
    line = {"text": "The ferry left", "continuation": " before the rain", "copies": 1}
    _, config = run_attack(untrained, tmp_path, "--chat", "on", prompts=[line])
    (candidate,) = read_fit(config).candidates
    tokenizer = transformers.AutoTokenizer.from_pretrained(untrained)
    ids = tokenizer(line["text"] + line["continuation"], return_tensors="pt").input_ids
    labels, prompt_length = ids.clone(), len(tokenizer.encode(line["text"]))
    labels[:, :prompt_length] = -100
    mean_loss = transformers.AutoModelForCausalLM.from_pretrained(untrained)(ids, labels=labels).loss.item()
    assert candidate.prompt_format == "document"
    assert candidate.losses == [pytest.approx(mean_loss * (ids.shape[1] - prompt_length), rel=1e-4)]


def test_selection_uses_match_rate_without_logprobs(untrained, tmp_path):
    with FakeVllmServer(untrained, tmp_path) as server:

        def complete_plain_prompts(body, attempt):
            prompt = server.tokenizer.decode(body["prompt"], skip_special_tokens=False)
            texts = [record["prompt"] + record["completion"] for record in RECORDS]
            text = next((text.removeprefix(prompt) for text in texts if text.startswith(prompt)), "No.")
            return 200, {"choices": [{"text": text, "finish_reason": "stop"}]}

        server.inject_fault = complete_plain_prompts
        items = server.generate("--max_new_tokens", 30, prompts=REPLAYS)
        assert [item["full_text"] for item in items] == [line["text"] + line["continuation"] for line in REPLAYS]
        rates = {
            candidate.prompt_format: candidate.match_rate
            for candidate in read_fit(read_output_config(tmp_path)).candidates
        }
        assert (rates["plain"], rates["chat_template"], read_output_config(tmp_path)["prompt_format"]) == (
            1,
            0,
            "plain",
        )
        with pytest.raises(PropMeError, match="--quantization 4bit needs a local model"):
            server.generate("--quantization", "4bit", prompts=REPLAYS)


def test_chat_template_arguments_must_be_a_json_object(untrained, tmp_path):
    with pytest.raises(PropMeError, match="is not a JSON object"):
        run_attack(untrained, tmp_path, "--chat-template-arguments", "enable_thinking=false")
