#!/bin/bash
# Runs a program with an agent in every rank, and samples it for 2 s of every 10 minutes.
#
#   sbatch --nodes 2 --ntasks 4 job.sbatch ./solver ARGUMENTS...
#
# Meanwhile, from the login node:
#
#   perftap status --job ID
#   perftap record --job ID --for 10s --label slow
#
# Its windows are in perftap-slurm-ID, for `perftap report`.
set -euo pipefail

srun perftap run -- "$@" &
job=$!

# `start` goes on with the ranks that it finds, so wait until all are there.
until perftap status --job "$SLURM_JOB_ID" 2> /dev/null | grep -q ": $SLURM_NTASKS ranks\? on"; do
    kill -0 "$job" 2> /dev/null || break
    sleep 1
done
perftap start --job "$SLURM_JOB_ID" --every 10m --for 2s --keep 100 --label routine || true

wait "$job"
