#!/bin/bash
# Independent parts, which need no GPU and no network between them:
#   job=$(sbatch --parsable examples/array.sbatch stats.yaml)
#   sbatch --dependency=afterok:$job --wrap "featstats merge stats --output stats"
#SBATCH --job-name=featstats
#SBATCH --array=0-15
#SBATCH --cpus-per-task=16
#SBATCH --requeue
PARTS=16  # fixed, so that one failed part can be submitted again with --array=K
featstats fit --config "$@" --part "$SLURM_ARRAY_TASK_ID/$PARTS"
