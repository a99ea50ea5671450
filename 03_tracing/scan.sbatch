#!/usr/bin/env bash
# Scan a corpus with a Slurm job array. Then run the same command once more, without --task:
#
#   flags=(--corpus corpus/ --tokenizer-model gpt2 --dataset generations.json --mem 48 --results-output results.jsonl.zst)
#   sbatch --wait --array=1-16 03_tracing/scan.sbatch "${flags[@]}"
#   propme trace "${flags[@]}"
#
# The last command scans any chunks that the jobs did not complete, fetches the documents, and writes the results.
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=12:00:00
set -euo pipefail
task=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$SLURM_ARRAY_TASK_COUNT
propme trace --task "$task" "$@"
