"""generate.py compared with unbatched transformers, and with invalid input and interruptions."""

import collections
import json
import math
import random
import resource
import shutil
import signal
import subprocess
import time
from unittest import mock

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
from generation_helpers import PYTHIA, SENTENCES, call_main, read_output_config, run_generation, save_tiny_llama
from helpers import build_command, get_script_error, save_jsonl

from propme.cli.loading import get_weight_cache
from propme.config.generation import DecodingSettings
from propme.errors import PropMeError
from propme.formats.generations import get_generation_provenance
from propme.generation.local.model import LocalModel
from propme.generation.local.sampling import choose_tokens
from propme.generation.tokenization.model_tokenizer import ModelTokenizer


@pytest.fixture
def generate(tmp_path, llama):
    def generate(*flags, prompts=SENTENCES, model=llama):
        return run_generation("generate", tmp_path, "--model", model, "--max_new_tokens", 12, *flags, prompts=prompts)

    return generate


def generate_reference_texts(name, texts, **options):
    """Yield the full decoded text of `model.generate` for each of `texts`, unbatched."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False, split_special_tokens=True)
        rows = model.generate(**inputs, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id, **options)
        yield from tokenizer.batch_decode(rows, skip_special_tokens=True)


@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.7}, {"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}]
)
def test_batched_generation_matches_unbatched(generate, llama, options):
    flags = [f"--{name.replace('return_sequences', 'generations')}={value}" for name, value in options.items()]
    actual_items = generate("--batch_size", 4, *flags)
    assert [item["full_text"] for item in actual_items] == list(generate_reference_texts(llama, SENTENCES, **options))
    new_texts = [item["full_text"].removeprefix(item["prompt"]) for item in actual_items]
    assert [item["completion"] for item in actual_items] == [text.strip() for text in new_texts]
    if not options:  # Both cases occur: SentencePiece's leading space is preserved, and none is added.
        assert {text.startswith(" ") for text in new_texts} == {True, False}


ARCHITECTURES = {model_type: {} for model_type in ("gpt2", "opt", "bloom", "falcon", "olmo2", "qwen3", "mamba")} | {
    "gptj": {"rotary_dim": 8},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8},
    "rwkv": {},  # It attends to padding, and mixes state between the rows of a batch.
    # Its decoder counts padding in position ids.
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.3, "forced_eos_token_id": None},
}


def save_architecture(model_type, directory, llama):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    token_options = {
        "vocab_size": 150,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        model_type, initializer_range=0.3, **sizes, **token_options, **ARCHITECTURES[model_type]
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    ModelTokenizer(str(llama)).save(directory)
    return directory


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_generation_matches_transformers_across_architectures(generate, llama, tmp_path, model_type):
    model = save_architecture(model_type, tmp_path / model_type, llama)
    prompts = [*SENTENCES, "the rain", "the ferry"]  # The last two have the same length.
    assert [item["full_text"] for item in generate(model=model, prompts=prompts)] == list(
        generate_reference_texts(model, prompts)
    )


def test_beam_search_rejects_unbatchable_model(generate, llama, tmp_path):
    with pytest.raises(PropMeError, match="drop --num_beams"):
        generate("--num_beams", 2, model=save_architecture("rwkv", tmp_path / "rwkv", llama))


def test_pythia_generation_matches_transformers(generate, tmp_path):
    prompts = SENTENCES[1::2]
    actual_texts = [item["full_text"] for item in generate(model=PYTHIA, prompts=prompts)]
    assert actual_texts == list(generate_reference_texts(PYTHIA, prompts))
    content = json.loads((tmp_path / "out.json").read_text())
    assert (content["format_version"], content["generated_items"], list(content["results"])) == (2, 3, ["in"])
    assert len(content["config"]["model_commit"]) == 40
    assert content["config"]["weights"] == content["config"]["model_commit"]


def test_generation_supports_encoder_decoder(generate, tmp_path):
    prompts = ["translate English to German: Thank you.", "translate English to German: The house is wonderful."]
    actual_items = generate(model="google-t5/t5-small", prompts=prompts)
    assert actual_items[0]["completion"] in ("Danke.", "Vielen Dank.")
    assert actual_items[1]["full_text"] == prompts[1] + " Das Haus ist wunderbar."
    assert json.loads((tmp_path / "out.json").read_text())["model_is_encoder_decoder"] is True


@pytest.mark.parametrize("flags", [[], ["--do_sample"]])
def test_model_generation_config_is_ignored(generate, tmp_path, flags):
    model_defaults = {"do_sample": True, "top_k": 2, "repetition_penalty": 3.0, "suppress_tokens": list(range(3, 60))}
    assert generate(*flags, model=save_tiny_llama(tmp_path / "with_defaults", **model_defaults)) == generate(*flags)


def test_sampling_depends_on_seed_not_batch_size(generate):
    flags = ["--do_sample", "--num_generations", 3]
    actual_items = generate(*flags, prompts=["", "", *SENTENCES])
    assert len({item["completion"] for item in actual_items}) > 20
    assert actual_items == generate(*flags, "--batch_size", 5, prompts=["", "", *SENTENCES])
    assert actual_items != generate(*flags, "--seed", 1, prompts=["", "", *SENTENCES])


def test_output_records_effective_decoding(generate, tmp_path, capsys):
    generate("--temperature", 0.7)
    assert "--temperature 0.7 has no effect" in capsys.readouterr().err
    greedy = read_output_config(tmp_path)
    assert (greedy["temperature"], greedy["top_p"]) == (0, 1)
    generate("--do_sample", "--temperature", 0.5)
    sampled = read_output_config(tmp_path)
    assert (sampled["temperature"], sampled["top_p"]) == (0.5, 0.95)
    generate()
    assert "no effect" not in capsys.readouterr().err

    with_unused_values = greedy | {"temperature": 0.7, "top_p": 0.95, "seed": 1}
    assert get_generation_provenance(with_unused_values) == get_generation_provenance(greedy)
    configs = [greedy, with_unused_values, sampled, sampled | {"seed": 1}, greedy | {"max_new_tokens": 13}]
    assert [DecodingSettings(max_new_tokens=12).matches_config(config) for config in configs] == [
        True,
        True,
        False,
        False,
        False,
    ]
    requested_decoding = DecodingSettings(max_new_tokens=12, do_sample=True, temperature=0.5)
    assert [requested_decoding.matches_config(config) for config in configs] == [False, False, True, False, False]


def test_output_records_weights_id(generate, tmp_path, llama):
    def get_recorded_weights(model):
        generate(model=model)
        return read_output_config(tmp_path)["weights"]

    copy = shutil.copytree(llama, tmp_path / "copy")
    assert (
        get_recorded_weights(llama) == get_recorded_weights(copy) != get_recorded_weights(save_tiny_llama(copy, seed=1))
    )


def test_sampling_has_no_default_top_k(generate):
    flags = ["--do_sample", "--temperature", 100, "--top_p", 1, "--max_new_tokens", 1, "--batch_size", 500]
    assert len({item["full_text"] for item in generate(*flags, "--num_generations", 500, prompts=["one"])}) > 80


def sample_tokens(logits, count, **settings):
    rngs = [random.Random(seed) for seed in range(count)]
    return choose_tokens(logits.repeat(count, 1), rngs, DecodingSettings(do_sample=True, **settings))


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (2, 1.0), (4, 0.8), (5, 0.9), (99, 0.9)])
def test_top_k_precedes_top_p_and_keeps_ties(top_k, top_p):
    logits = torch.tensor([[1.0, 1.2, 0.9, 2.0, 1.2, 0.8, 0.7]])
    allowed = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k)(None, logits))
    sampled_ids = sample_tokens(logits[0], 2000, temperature=1.0, top_p=top_p, top_k=top_k)
    assert set(sampled_ids.tolist()) == set(allowed[0].isfinite().nonzero().flatten().tolist())


def test_top_k_is_applied_and_recorded(generate, tmp_path):
    assert generate() == generate("--do_sample", "--temperature", 100, "--top_k", 1)
    with_top_k = read_output_config(tmp_path)
    without_top_k = with_top_k | {"top_k": 0}
    for top_k, expected in {0: [False, True], 1: [True, False]}.items():
        requested_decoding = DecodingSettings(max_new_tokens=12, do_sample=True, temperature=100, top_k=top_k)
        assert [
            requested_decoding.matches_config(with_top_k),
            requested_decoding.matches_config(without_top_k),
        ] == expected


def test_start_token_is_added_once(llama):
    without_start_token, with_start_token = ModelTokenizer(PYTHIA), ModelTokenizer(str(llama))
    assert (without_start_token.encode_prompt(""), with_start_token.encode_prompt("")) == ([0], [1])
    assert without_start_token.encode_prompt("the", start_of_document=True) == [
        0,
        *without_start_token.encode_prompt("the"),
    ]
    assert with_start_token.encode_prompt("the", start_of_document=True) == with_start_token.encode_prompt("the")
    assert 0 not in without_start_token.encode_prompt("a <|endoftext|> b")


def test_documents_are_encoded_by_tokenizer_json():
    """transformers splits the two spaces before a digit, which SmolLM2's tokenizer.json keeps together."""
    assert ModelTokenizer("HuggingFaceTB/SmolLM2-135M-Instruct").encode_prompt("  1") == [256, 33]


def compute_reference_nucleus(logits, temperature, top_p):
    scores = transformers.TopPLogitsWarper(top_p)(None, logits[None].double() / temperature)
    return scores.softmax(-1)[0].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_sampler_distribution_matches_transformers(seed):
    rng, sample_count = random.Random(seed), 4000
    logits = torch.tensor([rng.gauss(0, 2) for _ in range(rng.choice([2, 9, 70]))])
    temperature, top_p = rng.choice([0.3, 0.7, 2.0]), rng.choice([0.01, 0.5, 0.95, 1.0])
    sampled_ids = sample_tokens(logits, sample_count, temperature=temperature, top_p=top_p)
    counts = collections.Counter(sampled_ids.tolist())
    for token, probability in enumerate(compute_reference_nucleus(logits, temperature, top_p)):
        assert abs(counts[token] - probability * sample_count) <= 5 * math.sqrt(
            probability * (1 - probability) * sample_count
        ) + (probability > 0)


@pytest.mark.parametrize(
    ("name", "flag", "content"),
    [
        ("a.jsonl", "--input_jsonl", '\ufeff{"text": "one", "domain": 7}\r\n\r\n{"text": "a, b", "domain": null}'),
        ("a.csv", "--input_jsonl", 'Text;Domain\r\none;7\r\n"a, b";\r\n'),
        ("a.json", "--input_json", '{"7": ["one"], "default": [{"text": "a, b"}]}'),
    ],
)
def test_prompts_load_from_each_file_format(tmp_path, llama, name, flag, content):
    (tmp_path / name).write_bytes(content.encode())
    call_main(
        "generate", "--model", llama, flag, tmp_path / name, "--output-file", tmp_path / "o", "--max-new-tokens", 1
    )
    domains = json.loads((tmp_path / "o").read_text())["results"]["a"]
    assert {key: [item["prompt"] for item in group] for key, group in domains.items()} == {
        "7": ["one"],
        "default": ["a, b"],
    }


@pytest.mark.parametrize(
    ("flags", "prompts", "message"),
    [
        (["--max_input_tokens", 9], ["one", "one " * 20], "line 2: the prompt has 22 tokens"),
        (["--max_new_tokens", 127], ["one"], "line 1: 2 prompt tokens and 127 new tokens exceed"),
        (["--num_generations", 2], ["one"], "add --do_sample"),
        ([], ["", ""], "add --do_sample"),
        (["--do_sample", "--temperature", 0], ["one"], "above 0"),
        ([], [], "contains no prompts"),
        ([], [{"title": "one"}], "no known schema; pass --text-field title"),
        ([], [{"text": "one", "format_version": 99}], "upgrade PropMe"),
        (["--device", "abacus"], ["one"], "no device 'abacus'"),
    ],
)
def test_invalid_input_writes_no_files(generate, tmp_path, flags, prompts, message):
    with pytest.raises(PropMeError, match=message):
        generate(*flags, prompts=prompts)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_invalid_model_or_output_is_rejected(generate, tmp_path, llama):
    with pytest.raises(PropMeError, match="also an input"):
        generate("--output_file", tmp_path / "in.jsonl")
    with pytest.raises(PropMeError, match=r"cannot load .*no such directory"):
        generate(model=tmp_path / "absent")
    broken = LocalModel(str(llama))
    broken.model.lm_head.weight.data.fill_(math.nan)
    broken.save(tmp_path / "nan")
    with pytest.raises(PropMeError, match="logits are not finite"):
        generate(model=tmp_path / "nan")
    broken.model.model.save_pretrained(tmp_path / "nan")
    with pytest.raises(PropMeError, match="weights lack lm_head"):
        generate(model=tmp_path / "nan")


def test_output_never_overwrites_model_file(generate, tmp_path, llama):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "notes.txt").write_text("Trained on Tuesday.")
    (model / "model.safetensors").rename(tmp_path / "blob")
    (model / "model.safetensors").symlink_to(tmp_path / "blob")
    (tmp_path / "link.json").symlink_to(model / "config.json")
    prefixes = save_jsonl(tmp_path / "p.jsonl", [{"text": "one", "continuation": " and", "copies": 1}])
    for path in [*model.iterdir(), tmp_path / "blob", tmp_path / "link.json"]:
        original_bytes = path.read_bytes()
        with pytest.raises(PropMeError, match="would replace a model's file"):
            generate("--output_file", path, model=model)
        with pytest.raises(PropMeError, match="would replace a model's file"):
            call_main("extraction", "--prefixes", prefixes, "--model", model, "--output", path)
        assert path.read_bytes() == original_bytes

    for new_tokens in (1, 2):  # PropMe's own outputs in the model directory can be overwritten.
        job = ["--input_jsonl", prefixes, "--output_file", model / "out.json", "--max_new_tokens", new_tokens]
        call_main("generate", "--model", model, *job)
        assert read_output_config(model)["max_new_tokens"] == new_tokens


def test_output_never_overwrites_hub_cache_file(generate, tmp_path, monkeypatch):
    cached = save_jsonl(tmp_path / "hub" / "blobs" / "1234", [{"model_type": "llama"}])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(PropMeError, match="would replace a model's file"):
        generate("--output_file", cached)


@pytest.mark.parametrize(
    ("file", "content", "expected_hint"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", "{", "damaged"),
        ("config.json", '{"model_type": "abacus"}', "upgrade transformers"),
        ("config.json", '{"model_type": "abacus", "auto_map": {"AutoConfig": "own.Config"}}', "own code"),
        ("config.json", '{"model_type": "vit"}', "generates text"),
        ("model.safetensors", None, "weights and a tokenizer"),
    ],
)
def test_load_hint_matches_invalid_model_file(generate, tmp_path, llama, file, content, expected_hint):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / file).unlink()
    if content:
        (model / file).write_text(content)
    with pytest.raises(PropMeError, match=expected_hint):
        generate(model=model)


def test_load_hint_for_gpu_out_of_memory(generate):
    get_weight_cache().clear()
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    with (
        mock.patch.object(transformers.LlamaForCausalLM, "from_pretrained", side_effect=error),
        pytest.raises(PropMeError, match=r"GPU's free memory.*--dtype bfloat16"),
    ):
        generate()


@pytest.mark.parametrize(
    ("error_name", "expected_hint"),
    [
        ("GatedRepoError", "ask for access"),
        ("RepositoryNotFoundError", "no such directory or model"),
        ("RevisionNotFoundError", "in --revision"),
    ],
)
def test_load_hint_matches_hub_error(generate, monkeypatch, error_name, expected_hint):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    response = httpx2.Response(404, request=httpx2.Request("GET", "http://127.0.0.1"))
    hub_error = getattr(huggingface_hub.errors, error_name)("Refused.", response=response)
    with (
        mock.patch("transformers.utils.hub.hf_hub_download", side_effect=hub_error),
        mock.patch("propme.generation.local.checkpoint.identify_weights"),
        pytest.raises(PropMeError, match=expected_hint),
    ):
        generate("--revision", "0" * 40, model="made-up/model")


@pytest.mark.slow
def test_interrupted_job_resumes_without_data_loss(tmp_path, llama, capsys):
    prompts = save_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in SENTENCES])
    output = tmp_path / "out.json"
    flags = ["--model", llama, "--input_jsonl", prompts, "--output_file", output, "--do_sample"]
    flags += ["--num_generations", 30, "--batch_size", 3, "--max_new_tokens", 30]
    call_main("generate", *flags)
    expected_bytes = output.read_bytes()

    def read_journal():
        return b"".join(path.read_bytes() for path in tmp_path.glob("*.unfinished-*/journal.jsonl"))

    def run_with_file_size_limit(size):
        error = get_script_error(
            "generate",
            *flags,
            subprocess_options={"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))},
        )
        assert "File too large" in error
        assert output.read_bytes() == expected_bytes

    run_with_file_size_limit(1000)  # The write fails inside a journal line.
    for stop_signal, batch_count, exit_status in [
        (signal.SIGKILL, 8, -9),
        (signal.SIGINT, 20, 130),
        (signal.SIGKILL, 40, -9),
    ]:
        complete_lines = read_journal().rpartition(b"\n")[0]
        with subprocess.Popen(build_command("generate", *flags), stderr=subprocess.PIPE) as process:
            while read_journal().count(b"\n") < batch_count and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(stop_signal)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == exit_status
        assert complete_lines and read_journal().startswith(complete_lines)
        assert output.read_bytes() == expected_bytes
    run_with_file_size_limit(len(expected_bytes) - 1000)  # The write fails inside the output file.

    capsys.readouterr()
    call_main("generate", *flags, "--seed", 1)
    assert "from an interrupted run" not in capsys.readouterr().err
    call_main("generate", *flags)
    assert "180 from an interrupted run" in capsys.readouterr().err
    zero_runtime = {"runtime_seconds": 0}
    assert json.loads(output.read_bytes()) | zero_runtime == json.loads(expected_bytes) | zero_runtime
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.json"]
