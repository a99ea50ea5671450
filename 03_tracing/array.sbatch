#!/usr/bin/env bash
# Trace with a Slurm job array. The first argument is the output directory for the parts:
#
#   sbatch --array=1-16 03_tracing/array.sbatch parts/ --index-dir index/ --dataset generations.json
#   propme trace --merge-results parts/*.jsonl.zst --results-output results.jsonl.zst --summary-output summary.json
#
# If a task fails, resubmit the whole array.
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=12:00:00
set -euo pipefail
parts=$1
shift
task=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$SLURM_ARRAY_TASK_COUNT
propme trace --task "$task" --results-output "$parts/$SLURM_ARRAY_TASK_ID.jsonl.zst" "$@"
