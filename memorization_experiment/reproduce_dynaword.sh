#!/usr/bin/env bash
# Reproduce the paper's Dynaword experiments: three checkpoints of DFM, from download to report.
#
#     bash memorization_experiment/reproduce_dynaword.sh
#
# It needs a GPU, vLLM, access to Llama 2's tokenizer, and the disk and memory listed in preprocess.md.
# Rerun it to resume after an interruption. Arguments are passed to run_memorization_experiments.py.
# These environment variables override the defaults: CORPUS_DIR, TOKENIZER, MODEL, REVISION, SERVER, OUTPUT_DIR.
set -euo pipefail
script_directory=$(dirname "${BASH_SOURCE[0]}")
source "$script_directory/steps/environment.sh"
source "$script_directory/steps/reproduce_options.sh"

# 1. Fetch the corpus as DFM saw it: this revision, without four subsets. Later revisions add unseen text.
if [[ -z ${CORPUS_DIR:-} ]]; then
    CORPUS_DIR=$OUTPUT_DIR/corpora/dynaword
    "$PYTHON" -m huggingface_hub.cli.hf download danish-foundation-models/danish-dynaword --repo-type dataset \
        --revision 9e230b35e31a510e5ab909112ad5bfc9463b2c23 --local-dir "$CORPUS_DIR" --include 'data/*/*.parquet' \
        --exclude 'data/depbank/*' --exclude 'data/jvj/*' --exclude 'data/nordjyllandnews/*' --exclude 'data/synne/*'
fi

# 2. Build the index at the path that the presets expect.
propme index --data-dir "$CORPUS_DIR" --save-dir "$OUTPUT_DIR/indexes/dynaword" --tokenizer "${TOKENIZER:-llama}"

# 3. For each checkpoint: serve it, generate, trace, score and plot.
for preset in dynaword-stage1-generations dynaword-stage2-generations dynaword-generations; do
    bash "$script_directory/run_on_server.sh" "$preset" "${runner_flags[@]}"
done

# 4. Trace the prompts themselves, and compare the checkpoints.
propme run dynaword-prompts dynaword-stages-comparison "${runner_flags[@]}"
