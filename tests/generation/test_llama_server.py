"""generate_vllm.py against a real llama-server, with tiny Llamas that generate.py also runs."""

import contextlib

import pytest
from generation_helpers import SENTENCES, read_output_config, run_generation
from real_servers import find_free_port, needs_llama_server, run_llama_server, save_gguf, save_gguf_adapter, save_llama

from propme.errors import PropMeError
from propme.generation.server.backend import ServerBackend

pytestmark = needs_llama_server


@pytest.fixture(scope="module")
def models(tmp_path_factory, trained_tokenizers):
    """A transformers model directory for each tokenizer type, with a sibling GGUF file."""
    directories = {}
    for style, tokenizer in trained_tokenizers.items():
        directories[style] = save_llama(tmp_path_factory.mktemp("model") / style, tokenizer)
        save_gguf(directories[style], directories[style].with_suffix(".gguf"))
    return directories


@pytest.fixture
def model(models):
    return models["byte-level"]


@pytest.fixture
def llama_server(tmp_path):
    """A context manager that serves a model directory, and yields a function that generates with extra flags."""

    @contextlib.contextmanager
    def start_server(directory, *server_flags, port=None):
        with run_llama_server(directory.with_suffix(".gguf"), tmp_path / "log", *server_flags, port=port) as api_base:
            flags = ["--model", directory, "--served_as", f"{directory.name}.gguf", "--api_base", api_base]
            yield lambda *extra_flags, prompts=SENTENCES: run_generation(
                "generate_vllm", tmp_path, *flags, "--max_new_tokens", 12, *extra_flags, prompts=prompts
            )

    return start_server


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_greedy_completions_match_local_model(llama_server, models, tmp_path, style):
    prompts = [*SENTENCES, ""]
    with llama_server(models[style]) as generate_on_server:
        items = generate_on_server("--max_new_tokens", 32, prompts=prompts)
    config = read_output_config(tmp_path)
    assert (config["backend"], config["served_model"]["source"]) == ("llama.cpp", f"{models[style]}.gguf")
    assert items == run_generation(
        "generate", tmp_path, "--model", models[style], "--max_new_tokens", 32, prompts=prompts
    )
    # Some completions contain invalid UTF-8, for which the server returns HTTP 500 by default.
    assert any("\ufffd" in item["completion"] for item in items)


def test_repetition_penalty_covers_full_sequence(llama_server, model, tmp_path):
    prompts, length, penalty = [" ".join(SENTENCES), "one"], ["--max_new_tokens", 120], ["--repetition_penalty", 1.5]
    with llama_server(model) as generate_on_server:
        unpenalized = generate_on_server(*length, prompts=prompts)
        penalized = generate_on_server(*length, *penalty, prompts=prompts)
    assert penalized == run_generation("generate", tmp_path, "--model", model, *length, *penalty, prompts=prompts)
    assert penalized[0] != unpenalized[0] and penalized[1] != unpenalized[1]


def test_sampling_is_seeded_and_allows_duplicates(llama_server, model):
    sampling = ["--do_sample", "--num_generations", 4]
    with llama_server(model) as generate_on_server:
        samples = generate_on_server(*sampling, prompts=["My dog"])
        assert len({item["completion"] for item in samples}) == 4
        assert samples == generate_on_server(*sampling, prompts=["My dog"])
        # With this top_p the nucleus has one token, as for memorized text.
        deterministic_samples = generate_on_server(*sampling, "--top_p", 0.001, prompts=["My dog"])
        assert [item["completion"] for item in deterministic_samples] == [
            generate_on_server(prompts=["My dog"])[0]["completion"]
        ] * 4
        assert generate_on_server(*sampling, "--top_k", 1, prompts=["My dog"]) == deterministic_samples


def test_model_name_must_match_server_alias(llama_server, model):
    with llama_server(model, "--alias", "first,second") as generate_on_server:
        with pytest.raises(PropMeError, match=f"serves first, not {model}"):
            generate_on_server()
        assert generate_on_server("--served_as", "second") == generate_on_server(
            "--model", "first", "--tokenizer", model
        )
        with pytest.raises(PropMeError, match=f"responded as first, not {model}"):
            generate_on_server("--skip_server_check", "--server", "llama.cpp")


def test_wrong_tokenizer_of_equal_size_is_rejected(llama_server, model, models):
    with (
        llama_server(model) as generate_on_server,
        pytest.raises(PropMeError, match="its token ids decode to different text"),
    ):
        generate_on_server("--tokenizer", models["sentencepiece"])


def test_request_exceeding_context_is_rejected(llama_server, model):
    with (
        llama_server(model, "--context-shift") as generate_on_server,
        pytest.raises(PropMeError, match="context of 256"),
    ):
        generate_on_server("--max_new_tokens", 250)


def test_completion_truncated_by_context_is_rejected(llama_server, model):
    with (
        llama_server(model) as generate_on_server,
        pytest.raises(PropMeError, match=r"completion at \d+ of 300 new tokens"),
    ):
        generate_on_server("--skip_server_check", "--server", "llama.cpp", "--max_new_tokens", 300, prompts=["one"])


@pytest.mark.parametrize("change", ["model", "adapter"])
def test_restart_with_other_weights_is_detected(llama_server, model, tmp_path, monkeypatch, change):
    port, alias, flags = find_free_port(), ["--alias", "tiny"], ["--served_as", "tiny", "--batch_size", 1]
    if change == "model":
        other_arguments = [save_llama(tmp_path / "other", model / "tokenizer.json", seed=1)]
        save_gguf(other_arguments[0], tmp_path / "other.gguf")
    else:
        other_arguments = [model, "--lora", save_gguf_adapter(tmp_path / "other.gguf")]
    generate_completions = ServerBackend.generate_completions

    with contextlib.ExitStack() as exit_stack:

        def restart_after_two_tasks(server, tasks, *arguments):
            yield from generate_completions(server, tasks[:2], *arguments)
            exit_stack.close()
            exit_stack.enter_context(llama_server(*other_arguments, *alias, port=port))
            yield from generate_completions(server, tasks[2:], *arguments)

        generate_on_server = exit_stack.enter_context(llama_server(model, *alias, port=port))
        expected = generate_on_server(*flags)
        with monkeypatch.context() as patch, pytest.raises(PropMeError, match=r"changed from .* to .*other\.gguf"):
            patch.setattr(ServerBackend, "generate_completions", restart_after_two_tasks)
            generate_on_server(*flags)
        with pytest.raises(PropMeError, match=r"but the server now has .*other\.gguf"):
            generate_on_server(*flags)
    with llama_server(model, *alias) as generate_on_server:
        assert generate_on_server(*flags) == expected
    assert not list(tmp_path.glob("out.json.*"))
