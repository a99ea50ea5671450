#!/usr/bin/env bash
# Reproduce the paper's Common Pile experiments: Comma and DFM's checkpoints, from download to report.
#
#     bash memorization_experiment/reproduce_commonpile.sh
#
# It needs a GPU, vLLM, access to Llama 2's tokenizer, and the disk and memory listed in preprocess.md.
# Rerun it to resume after an interruption. Arguments are passed to run_memorization_experiments.py.
# These environment variables override the defaults: CORPUS_DIR, TOKENIZER, MODEL, REVISION, SERVER, OUTPUT_DIR.
set -euo pipefail
script_directory=$(dirname "${BASH_SOURCE[0]}")
source "$script_directory/steps/environment.sh"
source "$script_directory/steps/reproduce_options.sh"

# 1. Fetch the corpus at the revision that DFM saw.
if [[ -z ${CORPUS_DIR:-} ]]; then
    CORPUS_DIR=$OUTPUT_DIR/corpora/commonpile
    "$PYTHON" -m huggingface_hub.cli.hf download common-pile/comma_v0.1_training_dataset --repo-type dataset \
        --revision 5afc546db324e7f39f297ba757c9a60547151e7c --local-dir "$CORPUS_DIR" --include '*.jsonl.gz'
fi

# 2. Build the index at the path that the presets expect.
propme index --data-dir "$CORPUS_DIR" --save-dir "$OUTPUT_DIR/indexes/commonpile" --tokenizer "${TOKENIZER:-llama}"

# 3. For each model: serve it, generate, trace, score and plot.
for preset in commonpile{,-dfm-stage1,-dfm-stage2,-dfm}-generations; do
    bash "$script_directory/run_on_server.sh" "$preset" "${runner_flags[@]}"
done

# 4. Trace the prompts themselves, and compare the checkpoints and the two models.
propme run commonpile-prompts commonpile-dfm-stages-comparison commonpile-comma-dfm "${runner_flags[@]}"
