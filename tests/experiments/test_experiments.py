"""Loading of experiment files and presets, and the commands that the runner plans for them."""

import ast
import re
import subprocess

import pytest
from helpers import ROOT, get_script_error, run_script

from propme.config import get_setting_fields
from propme.errors import PropMeError
from propme.experiments.config import TABLES
from propme.experiments.generation_step import GenerationStep
from propme.experiments.loader import ExperimentLoader
from propme.experiments.overrides import Override
from propme.experiments.plan import build_plan

RUNNER = "run_memorization_experiments"
DFM = "danish-foundation-models/dfm-decoder-open-v0-7b-pt"
MINIMAL_EXPERIMENT = '[corpora.mine]\ndata = "corpus"\n[models.gpt2]\n'


@pytest.fixture
def load_experiment(tmp_path):
    """A function that loads a preset by name, or an experiment from TOML text."""
    (tmp_path / "corpus").mkdir()

    def load_experiment(target, *overrides):
        if isinstance(target, bytes) or "\n" in target:
            (tmp_path / "mine.toml").write_bytes(target if isinstance(target, bytes) else target.encode())
            target = str(tmp_path / "mine.toml")
        return ExperimentLoader(ROOT / "memorization_experiment", tmp_path / "out", overrides).load(target)

    return load_experiment


def get_step_options(experiment, script):
    return [step.options for step in build_plan([experiment]) if step.script == script]


@pytest.mark.parametrize(
    ("preset", "model", "revision", "match_mode", "span_length"),
    [
        ("commonpile", "common-pile/comma-v0.1-2t", "main", "mixed", 70),
        ("commonpile-dfm", DFM, "main", "mixed", 70),
        ("commonpile-dfm-stage1", DFM, "stage1", "mixed", 70),
        ("commonpile-dfm-stage2", DFM, "stage2", "mixed", 70),
        ("dynaword", DFM, "main", "text", 119),
        ("dynaword-stage1", DFM, "stage1", "text", 119),
        ("dynaword-stage2", DFM, "stage2", "text", 119),
    ],
)
def test_presets_match_paper_settings(load_experiment, preset, model, revision, match_mode, span_length):
    experiment = load_experiment(f"{preset}-generations")
    assert experiment.settings == ["generic", "specific", "prefix"]
    decoding = {"model": model, "revision": revision, "do_sample": False, "max_new_tokens": 256}
    tracing = {
        "match_mode": match_mode,
        "n_token_span_ratio": span_length,
        "docs_per_span": 10,
        "k_eidetic_values": "1,5,10",
    }
    assert [decoding.items() <= options.items() for options in get_step_options(experiment, "generate")] == [True] * 3
    trace_options = get_step_options(experiment, "simple_trace")
    assert [tracing.items() <= options.items() for options in trace_options] == [True] * 3


def test_comparisons_reuse_preset_runs(load_experiment):
    names = [line.split()[0] for line in run_script(RUNNER, "--list").stdout.splitlines() if "Group: " not in line]
    names = [name for name in names if not name.endswith("-five-settings")]
    directories = {load_experiment(name).directory for name in names if name.endswith("-generations")}
    comparisons = [load_experiment(name) for name in names if not name.endswith(("-generations", "-prompts"))]
    assert (len(names), sorted(len(comparison.runs) for comparison in comparisons)) == (14, [2, 2, 3, 3, 6])
    assert {run.directory for comparison in comparisons for run in comparison.runs.values()} == directories
    assert len([step for step in build_plan(comparisons) if isinstance(step, GenerationStep)]) == 7 * 3


def test_prompts_preset_needs_no_model(load_experiment):
    steps = build_plan([load_experiment("dynaword-prompts")])
    assert not any(step.script in ("generate", "compute_propensity_metrics") for step in steps)
    assert "--index-dir" not in steps[0].arguments


@pytest.mark.parametrize(
    ("corpus", "model"),
    [("dynaword", DFM), ("commonpile", "common-pile/comma-v0.1-2t"), ("dolma3", "allenai/Olmo-3-1125-32B")],
)
def test_five_settings_preset_requires_only_prompts(load_experiment, corpus, model):
    with pytest.raises(PropMeError, match="--prompts specific=FILE"):
        load_experiment(f"{corpus}-five-settings")
    experiment = load_experiment(
        f"{corpus}-five-settings", Override(("corpora", "*", "prompts", "specific"), "generic_en")
    )
    expected = {"model": model, "num_generations": 10, "temperature": 0.7, "top_p": 0.95, "max_new_tokens": 256}
    assert [expected.items() <= options.items() for options in get_step_options(experiment, "generate")] == [True] * 5
    (prefixes,) = get_step_options(experiment, "extract_prefixes")
    assert (prefixes["num_docs"], prefixes["prefix_start"]) == (1000, "opening")


def test_index_step_excludes_held_out_files(load_experiment, tmp_path):
    (tmp_path / "corpus/val.jsonl").touch()
    corpus, held_out = get_step_options(
        load_experiment(MINIMAL_EXPERIMENT.replace("[models", 'held_out = "corpus/val.jsonl"\n[models')), "build_index"
    )
    assert (corpus["exclude"], held_out["exclude"]) == ([str(tmp_path / "corpus/val.jsonl")], [])


def test_reference_is_scored_only_as_control(load_experiment, tmp_path):
    experiment = load_experiment(MINIMAL_EXPERIMENT + "[models.base]\nreference = true\n")
    models = [options["model"] for options in get_step_options(experiment, "generate")]
    assert models == ["gpt2", "gpt2", "base", "base"]
    (scoring,) = get_step_options(experiment, "compute_propensity_metrics")
    assert scoring["run"] == (f"gpt2 on mine={tmp_path}/out/mine/gpt2-on-mine",)
    assert scoring["reference_of"] == (f"gpt2 on mine={tmp_path}/out/mine/base-on-mine",)


def test_sweep_expands_combinations_and_axes(load_experiment):
    sweep = '[sweep]\n"generation.temperature" = [0.5, 1.0]\nprompts.prefix_tokens = [10, 20, 40]\n'
    experiment = load_experiment("generation.do_sample = true\n" + MINIMAL_EXPERIMENT + sweep)
    runs = [(run.config.generation.temperature, run.config.prompts.prefix_tokens) for run in experiment.runs.values()]
    assert runs == [(temperature, tokens) for temperature in (0.5, 1.0) for tokens in (10, 20, 40)]
    temperature, length = get_step_options(experiment, "plot_sweep")
    assert (temperature["axis"], temperature["at"]) == ("generation.temperature", ["0.5"] * 3 + ["1.0"] * 3)
    assert (length["at"], length["series"][::3]) == (["10", "20", "40"] * 2, ["temperature 0.5", "temperature 1.0"])
    with pytest.raises(PropMeError, match="change its values with --set"):
        load_experiment(
            MINIMAL_EXPERIMENT + "[sweep]\nprompts.prefix_tokens = [10, 20]\n",
            Override(("prompts", "prefix_tokens"), 5),
        )


def test_sweep_paths_are_relative_to_file(load_experiment, tmp_path):
    experiment = load_experiment(MINIMAL_EXPERIMENT + '[sweep]\nmodels.gpt2.model = ["./step-1", "./step-2"]\n')
    assert {label: run.model.model for label, run in experiment.runs.items()} == {
        f"model step-{n}": str(tmp_path / f"step-{n}") for n in (1, 2)
    }


def test_promptless_settings_always_sample(load_experiment):
    experiment = load_experiment('settings = ["generic", "unconditional", "minimal_cue"]\n' + MINIMAL_EXPERIMENT)
    assert [options["do_sample"] for options in get_step_options(experiment, "generate")] == [False, True, True]


def test_loader_resolves_paths_and_sanitizes_names(load_experiment, tmp_path):
    (tmp_path / "tuned").mkdir()
    experiment = load_experiment(MINIMAL_EXPERIMENT + '[models."../../x"]\nmodel = "tuned"\n')
    assert [run.model.model for run in experiment.runs.values()] == ["gpt2", str(tmp_path / "tuned")]
    assert {run.directory.parent for run in experiment.runs.values()} == {tmp_path / "out/mine"}
    assert build_plan([experiment])[0].runtime_options["data_dir"] == [str(tmp_path / "corpus")]


def test_index_step_overwrites_only_shared_indexes(load_experiment):
    assert "--overwrite" in build_plan([load_experiment(MINIMAL_EXPERIMENT)])[0].arguments
    experiment = load_experiment(MINIMAL_EXPERIMENT, Override(("corpora", "mine", "index"), "user-index"))
    assert "--overwrite" not in build_plan([experiment])[0].arguments


def test_config_keys_become_stage_flags(load_experiment):
    text = MINIMAL_EXPERIMENT.replace("[models", "shards = 3\nmem = 2.5\n[models") + "[tracing]\nmetric_decimals = 4\n"
    commands = [" ".join(step.arguments) for step in build_plan([load_experiment(text)])]
    assert "--shards 3 " in commands[0]
    assert "--mem 2.5 " in commands[0]
    assert sum("--metric-decimals 4 " in command for command in commands) == 2


def test_config_keys_are_documented():
    manual = (ROOT / "docs/experiments.md").read_text("utf-8")
    keys = {key.encode_name for table in TABLES.values() for key in get_setting_fields(table)} - {"format_version"}
    assert {key for key in keys if not re.search(rf"`\[?{key}[`.\]]", manual)} == set()


def iter_suggested_flags(path):
    """Yield the flags that the string literals in `path` mention, excluding docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield from re.findall(r"(?<= )--[a-z][\w-]+", node.value)


def test_runner_accepts_flags_suggested_by_stages():
    packages = ("index", "prompts", "generation", "config")
    paths = [path for name in packages for path in ROOT.glob(f"propme/{name}/**/*.py")]
    paths = [path for path in paths if path.stem not in ("extraction", "work_map")]
    paths += [ROOT / "propme/readers/diagnostics.py", ROOT / "propme/hub/output_guard.py"]
    paths += [ROOT / f"memorization_experiment/{name}.py" for name in ("make_prompts", "extract_prefixes")]
    other_commands_flags = {"--full", "--samples", "--input-jsonl", "--enable-deterministic-inference"}
    other_commands_flags |= {"--chat", "--stride", "--corpus", "--index-dir", "--held-out-index-dir", "--save-dir"}
    suggested_flags = {flag.replace("_", "-") for path in paths for flag in iter_suggested_flags(path)}
    assert {"--overwrite", "--skip-bad-records", "--max-input-tokens", "--dtype", "--prompts"} <= suggested_flags
    assert suggested_flags - other_commands_flags <= set(
        re.findall(r"^  (--[\w-]+)", run_script(RUNNER, "--help").stdout, re.M)
    )


def test_shared_index_directory_name_is_stable(load_experiment):
    (run,) = load_experiment('[corpora.mine]\ndata = "/data/corpus"\ntokenizer = "gpt2"\n').runs.values()
    assert run.corpus.index[0].endswith("/out/indexes/mine-b9e76855")


def test_loader_accepts_bom_and_crlf(load_experiment):
    assert load_experiment(b"\xef\xbb\xbf" + MINIMAL_EXPERIMENT.replace("\n", "\r\n").encode()) == load_experiment(
        MINIMAL_EXPERIMENT
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (MINIMAL_EXPERIMENT + "revision = main\n", "line 4"),
        (MINIMAL_EXPERIMENT.encode() + b'revision = "bl\xe5"\n', "line 4: not UTF-8"),
        (MINIMAL_EXPERIMENT + "[generation]\nmax_tokens = 5\n", "Unknown key `max_tokens` - at `generation`"),
        (MINIMAL_EXPERIMENT + "[prompts]\ncount = 0\n", ">= 1 - at `prompts.count`"),
        (MINIMAL_EXPERIMENT + '[tracing]\nmatch_mode = "fuzzy"\n', "'fuzzy'"),
        ('settings = ["specific"]\n' + MINIMAL_EXPERIMENT, "'specific' has no prompts"),
        ('settings = ["../up"]\n' + MINIMAL_EXPERIMENT, "settings[0]"),
        (MINIMAL_EXPERIMENT.replace('"corpus"', '""'), "length >= 1"),
        (MINIMAL_EXPERIMENT + 'model = ""\n', "length >= 1"),
        ("[models.gpt2]\n", "names no corpus"),
        ('corpora = "x"\n', "at `corpora`"),
        ('extends = "mine.toml"\n', "remove the cycle"),
        ('compare.a = "mine.toml"\n', "remove the cycle"),
        ('extends = "nothing"\n', "neither a .toml file nor a preset"),
        ('seed = 1\ncompare.a = "dynaword-generations"\n', "'seed' has no effect"),
        ("format_version = 99\n", "upgrade PropMe"),
        (MINIMAL_EXPERIMENT + "reference = true\n", "the only model is the reference"),
        (MINIMAL_EXPERIMENT + "reference = true\n[models.b]\nreference = true\n[models.c]\n", "choose one"),
        (MINIMAL_EXPERIMENT + '[models.b]\nmodel = "gpt2"\nreference = true\n', "the reference is the same model"),
        (MINIMAL_EXPERIMENT.replace("[models", 'held_out = "corpus"\n[models'), "both `data` and `held_out`"),
        (MINIMAL_EXPERIMENT + "[sweep]\nseed = 3\n", "must be a non-empty list"),
        (MINIMAL_EXPERIMENT + "[sweep]\nseed = [3, 3]\n", "share a directory"),
        (MINIMAL_EXPERIMENT + "[sweep]\nprompts.cout = [3, 4]\n", "Unknown key `cout`"),
        (MINIMAL_EXPERIMENT + "[sweep]\ngeneration.temperature = [0.5, 1]\n", "add generation.do_sample"),
        (MINIMAL_EXPERIMENT + '[sweep]\nmodels.gtp2.revision = ["a"]\n', "names no model"),
        (MINIMAL_EXPERIMENT + f"[sweep]\nseed = {[*range(201)]}\n", "201 combinations"),
        (MINIMAL_EXPERIMENT + '[models."GPT2"]\n', "share a directory"),
        (MINIMAL_EXPERIMENT.replace('"corpus"', '"gone"'), "gone does not exist"),
        (MINIMAL_EXPERIMENT + 'model = "./gone"\n', "no model at"),
        (MINIMAL_EXPERIMENT + "[generation]\nnum_generations = 3\n", "add --do_sample"),
        (MINIMAL_EXPERIMENT + '[tracing]\nlength_buckets = "9-1"\n', "invalid length bucket"),
        (MINIMAL_EXPERIMENT.replace("[models", 'language = "fr"\n[models'), 'add prompts.generic = "FILE"'),
    ],
)
def test_plan_rejects_invalid_experiment(load_experiment, text, expected_message):
    with pytest.raises(PropMeError) as error:
        build_plan([load_experiment(text)])
    assert expected_message in str(error.value)


def test_runner_rejects_invalid_flags(tmp_path):
    def get_error(*arguments):
        return get_script_error(RUNNER, *arguments, cwd=tmp_path)

    assert "--dynaword-index-dir" in get_error("dynaword-generations")
    assert "no such model" in get_error("dynaword-generations", "--set", "models.dmf.revision=x")
    assert "Unknown key `cout`" in get_error("dynaword-generations", "--set", "prompts.cout=5")
    assert "two revisions" in get_error(
        "dynaword-stages-comparison", "--dry-run", "--api-base", "http://127.0.0.1:1/v1"
    )
    assert not any(tmp_path.iterdir())


def test_printed_commands_round_trip_through_shell(tmp_path):
    title, index = "-$(touch ran) `x` 'q' \x1b[31m\n🦉", "my [index]; $HOME"
    flags = ["--set", f"title={title}", "--dynaword-index-dir", index, "--limit", 7, "--match-mode", "mixed"]
    stdout = run_script(RUNNER, "dynaword-generations", "--dry-run", *flags, cwd=tmp_path).stdout
    assert "\x1b" not in stdout
    script = "".join(f"printf '%s\\0' {line}\n" for line in stdout.splitlines())
    arguments = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).split("\0")
    assert {f"--title={title}", str(tmp_path / index)} <= {*arguments}
    assert [arguments[arguments.index(flag) + 1] for flag in ("--limit", "--match-mode")] == ["7", "mixed"]
    assert not any(tmp_path.iterdir())
