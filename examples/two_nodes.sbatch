#!/usr/bin/env bash
# FSDP across 2 nodes and tensor parallel inside each, on 4 GPUs a node. From the repository's root:
#
#   sbatch examples/two_nodes.sbatch --model llama3-8b --data tokens.bin --batch 16 --seq 4096 --out runs/first
#
# Slurm tells each process its rank and where the others are. Submit it again, and it resumes from --out.

#SBATCH --job-name=weft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# Five minutes before the limit, ranks save a checkpoint and stop.
#SBATCH --signal=USR1@300

mesh=dp=$SLURM_JOB_NUM_NODES,tp=$SLURM_NTASKS_PER_NODE
exec srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" build/bin/weft train --mesh "$mesh" "$@"
