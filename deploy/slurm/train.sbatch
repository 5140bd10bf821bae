#!/bin/bash
# Trains with one rank for each GPU, across time limits and pre-emptions. Activate the environment,
# and give the training command as arguments. Options of sbatch override those below.
#
#   sbatch --nodes=4 deploy/slurm/train.sbatch python -m harness.bert_pretrain --flagfile=job.flags
#
#SBATCH --job-name=harness
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
# With --gpus-per-task=1, NCCL may be unable to reach the other GPUs of a node.
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# The ranks get this signal 5 minutes before the time limit, and save.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# On pre-emption, Slurm sends SIGTERM to this script and to the ranks, and requeues the job itself.
# This script ignores the signal, so that the ranks have time to save.
trap : TERM

# These options keep srun from killing rank 0, which may still be uploading or exporting when the
# other ranks have exited.
srun --kill-on-bad-exit=0 --wait=0 "$@"
status=$?

if ((status == 128 + $(kill -l USR1))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
