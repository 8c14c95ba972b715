#!/bin/bash
# One job on several nodes: sbatch examples/nodes.sbatch stats.yaml
# A requeued job continues from its saved progress, if output.dir is shared by the nodes.
#SBATCH --job-name=featstats
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --requeue
srun --kill-on-bad-exit=1 featstats fit --config "$@"
