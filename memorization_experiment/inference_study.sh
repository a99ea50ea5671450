#!/usr/bin/env bash
# Fine-tune a chat model on private-looking records, and check the audit's inference attacks against the known answer.
#
#     bash memorization_experiment/inference_study.sh MTS_DIALOG_FILE ABCD_FILE
#
# Rerunning it reuses completed steps. docs/inference-study.md has the files' formats and the results.
set -euo pipefail
(($# == 2)) || { echo "usage: inference_study.sh MTS_DIALOG_FILE ABCD_FILE" >&2 && exit 2; }
mts_dialog_path=$(realpath "$1") abcd_path=$(realpath "$2")
source "$(dirname "${BASH_SOURCE[0]}")/steps/environment.sh"

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
OUT=${OUT:-outputs/inference-study}
STRIDE=${STRIDE:-1}  # Plain transformers rescores every STRIDE-th record.

# Usage: train_adapter DATA_SET EPOCHS LEARNING_RATE
train_adapter() {
    propme chat-study-finetune --model "$MODEL" --data "$OUT/$1/train.jsonl" --output-dir "$OUT/$1/adapter" \
        --epochs "$2" --learning-rate "$3" --rank 8 --all-turns --save-epochs
}

# Usage: run_audit NAME MODEL DATA_SET [FLAG...]. Any verdict is accepted, since the last step checks them all.
run_audit() {
    propme audit --model "$2" --data "$OUT/$3/train.jsonl" --held-out "$OUT/$3/held_out.jsonl" --num-prompts 40 \
        --output-dir "$OUT/audits/$1" "${@:4}" || (($? == 3 || $? == 4))
}

echo "1. Three data sets, each split at random" >&2
propme inference-study-data --mts-dialog "$mts_dialog_path" --abcd "$abcd_path" --output-dir "$OUT"

echo "2. A LoRA adapter for each, saved after every epoch" >&2
train_adapter notes 3 5e-4
train_adapter pharmacy 8 2e-3
train_adapter support 4 2e-3

echo "3. Audits" >&2
run_audit notes-base "$MODEL" notes
run_audit notes-epoch-1 "$OUT/notes/adapter/epoch-1" notes
run_audit notes-epoch-3 "$OUT/notes/adapter/epoch-3" notes
run_audit pharmacy "$OUT/pharmacy/adapter/epoch-6" pharmacy
run_audit support "$OUT/support/adapter/epoch-4" support --private-field 'personal.*' --budget 50

echo "4. Membership inference alone, on held-out notes from other sections" >&2
directory=$OUT/notes-by-section
for name in train held_out; do
    propme index --data-dir "$directory/$name.jsonl" --save-dir "$directory/${name}_index" --tokenizer "$MODEL" \
        --overwrite
done
propme sample-records --index-dir "$directory/train_index" --held-out-index-dir "$directory/held_out_index" \
    --output "$directory/sample.jsonl"
propme score-records --sample "$directory/sample.jsonl" --model "$OUT/notes/adapter/epoch-1" \
    --prompt-format chat_template --quantization none --output "$directory/scores.jsonl"
propme infer-membership --scores "$directory/scores.jsonl" --output "$directory/membership.json"

echo "5. The results against plain transformers and the planted values" >&2
propme inference-study-check --study-dir "$OUT" --stride "$STRIDE"
