#!/usr/bin/env bash
# A pipeline stage on each of 2 nodes, and 4 data-parallel replicas of the pipeline. From the repository's root:
#
#   sbatch examples/pipeline.sbatch
#
# `build/bin/weft train --mesh "$mesh" ...` takes the example's place for a real model.

#SBATCH --job-name=weft-pipeline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:10:00

mesh=pp=$SLURM_JOB_NUM_NODES,replicate=$SLURM_NTASKS_PER_NODE
exec srun --kill-on-bad-exit build/bin/pipeline "$mesh"
