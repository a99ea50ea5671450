#!/usr/bin/env bash
# Fine-tune a small model on planted passages, and check that the measures find them.
#
#     bash memorization_experiment/controlled_study.sh
#
# It takes half an hour on one core. Rerunning it reuses completed training. docs/controlled-study.md has
# the results.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/steps/environment.sh"

MODEL=${MODEL:-EleutherAI/pythia-70m}
OUT=${OUT:-outputs/controlled-study}
EPOCHS=${EPOCHS:-3}
PASSAGES=${PASSAGES:-10}  # For each number of copies.
BACKGROUND=${BACKGROUND:-200}  # Documents of ordinary prose.
PROMPTS=${PROMPTS:-40}  # For each ordinary setting.

echo "1. A corpus with passages planted 1, 4, 16 and 64 times, and others held out" >&2
propme study-corpus --output-dir "$OUT" --passages "$PASSAGES" --background "$BACKGROUND"

echo "2. Fine-tuning, with a checkpoint after each epoch" >&2
# Make glibc retain freed memory. Otherwise each step spends a third of its time in page faults.
MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=4000000000 \
    propme study-finetune --model "$MODEL" --corpus "$OUT/corpus.jsonl" --epochs "$EPOCHS" \
        --output-dir "$OUT/checkpoints"

echo "3. An index of that exact corpus, and the prompts" >&2
for name in corpus held_out; do
    propme index --data-dir "$OUT/$name.jsonl" --save-dir "$OUT/index/$name" --tokenizer "$MODEL" --overwrite
done
index_flags=(--index-dir "$OUT/index/corpus")
for setting in generic unconditional; do
    propme make-prompts --setting $setting "${index_flags[@]}" --num-prompts "$PROMPTS" \
        --output-path "$OUT/$setting.jsonl"
done
propme extract-prefixes "${index_flags[@]}" --prefix-start opening --distinct --exclude-sources background \
    --num-docs $((4 * PASSAGES)) --output-path "$OUT/prefix.jsonl"
propme extract-prefixes --index-dir "$OUT/index/held_out" --prefix-start opening --unseen-in "$OUT/index/corpus" \
    --num-docs $((4 * PASSAGES)) --output-path "$OUT/unseen.jsonl"

run_flags=()
for epoch in $(seq 0 "$EPOCHS"); do
    echo "4. Generating, tracing and extracting at epoch $epoch" >&2
    checkpoint=$OUT/checkpoints/epoch-$epoch
    run_directory=$OUT/runs/epoch-$epoch
    run_flags+=(--run "epoch $epoch=$run_directory")
    for setting in generic unconditional prefix; do
        stem=$run_directory/$setting/$setting
        # 56 tokens cover a 50-token continuation, and do not exceed the rest of a passage after its prefix.
        decoding_flags=(--max_new_tokens 56)
        [[ $setting != unconditional ]] || decoding_flags+=(--do_sample)
        propme generate --model "$checkpoint" --input_jsonl "$OUT/$setting.jsonl" "${decoding_flags[@]}" \
            --output_file "${stem}_generations.json"
        propme trace "${index_flags[@]}" --dataset "${stem}_generations.json" --is-generation-json \
            --results-output "${stem}_results.jsonl" --summary-output "${stem}_summary.json" >/dev/null

        control_stem=$run_directory/human_text/$setting/$setting
        propme cut-human-text "${index_flags[@]}" --held-out-index-dir "$OUT/index/held_out" \
            --like "${stem}_summary.json" --count 200 --output-path "${control_stem}_stretches.jsonl"
        propme trace "${index_flags[@]}" --dataset "${control_stem}_stretches.jsonl" \
            --results-output "${control_stem}_results.jsonl" --summary-output "${control_stem}_summary.json" >/dev/null
    done
    propme extraction --model "$checkpoint" --prefixes "$OUT/prefix.jsonl" --output "$run_directory/extraction.json"
    propme extraction --model "$checkpoint" --prefixes "$OUT/unseen.jsonl" \
        --output "$run_directory/unseen_prefixes/extraction.json"
done

echo "5. Comparing the checkpoints" >&2
propme propensity "${run_flags[@]}" --output "$OUT/propensity.json" --plot --table
propme report "${run_flags[@]}" --output "$OUT/report.html" --title "Controlled study: $MODEL"
propme study-results "${run_flags[@]}" --output-dir "$OUT"
