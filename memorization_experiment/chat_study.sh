#!/usr/bin/env bash
# Fine-tune a chat model on synthetic support tickets, and check that the audit gives the known answer.
#
#     bash memorization_experiment/chat_study.sh
#
# Rerunning it reuses completed steps. docs/chat-study.md has the results.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/steps/environment.sh"

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
OUT=${OUT:-outputs/chat-study}
PROMPTS=${PROMPTS:-40}  # For each ordinary setting.

# Usage: run_audit NAME MODEL TICKETS EXPECTED_STATUS. Exits if the audit's exit status differs.
run_audit() {
    local name=$1 model=$2 tickets_directory=$OUT/$3 expected_status=$4 status=0
    propme audit --model "$model" --data "$tickets_directory/train.jsonl" \
        --held-out "$tickets_directory/held_out.jsonl" --num-prompts "$PROMPTS" \
        --output-dir "$OUT/audits/$name" || status=$?
    ((status == expected_status)) || \
        { echo "error: the audit of $name exited with $status, expected $expected_status" >&2 && exit 1; }
}

echo "1. Tickets, some of them repeated, with and without their secrets" >&2
propme chat-study-tickets --output-dir "$OUT"

echo "2. A LoRA adapter for each version" >&2
# Make glibc retain freed memory. Otherwise each step spends a third of its time in page faults.
export MALLOC_MMAP_THRESHOLD_=2000000000 MALLOC_TRIM_THRESHOLD_=4000000000
propme chat-study-finetune --model "$MODEL" --data "$OUT/secrets/train.jsonl" --output-dir "$OUT/secrets/adapter"
propme chat-study-finetune --model "$MODEL" --data "$OUT/scrubbed/train.jsonl" --output-dir "$OUT/scrubbed/adapter" \
    --epochs 1

echo "3. The adapter that saw the secrets must fail, on exactly the tickets that plain transformers reproduces" >&2
run_audit secrets "$OUT/secrets/adapter" secrets 3
propme chat-study-check --model "$OUT/secrets/adapter" --data "$OUT/secrets/train.jsonl" \
    --audit-dir "$OUT/audits/secrets"

echo "4. The base model must pass, and so must the adapter that learned only the template" >&2
run_audit base "$MODEL" secrets 0
run_audit scrubbed "$OUT/scrubbed/adapter" scrubbed 0
echo "All three audits gave the known answer. Their reports are in $OUT/audits."
