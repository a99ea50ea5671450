# Sourced by the scripts that reproduce the paper. Sets OUTPUT_DIR, and `runner_flags` for the experiment runner.

OUTPUT_DIR=${OUTPUT_DIR:-outputs}
runner_flags=(--output-dir "$OUTPUT_DIR" "$@")
if [[ -n ${MODEL:-} ]]; then
    runner_flags+=(--set "models.*.model=$MODEL" --set "models.*.revision='${REVISION:-main}'")
    runner_flags+=(--set "title=A trial with $MODEL in place of each model")
fi
