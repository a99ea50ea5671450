#!/usr/bin/env bash
# Build one index with a Slurm job array. Pass --shards or --mem:
#
#   sbatch --array=1-8 01_indexing/array.sbatch --data-dir corpus/ --save-dir index/ --tokenizer llama --mem 480
#
# The last job to finish completes the index. If one fails, resubmit the whole array: completed work is reused.
#SBATCH --cpus-per-task=64
#SBATCH --mem=500G
#SBATCH --time=12:00:00
set -euo pipefail
task=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$SLURM_ARRAY_TASK_COUNT
propme index --task "$task" "$@"
