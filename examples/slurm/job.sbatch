#!/bin/bash
# Runs a program with an agent in every rank, and samples it for 2 s in every 10 minutes.
#
#   sbatch --nodes 2 --ntasks 4 job.sbatch ./solver ARGUMENTS...
#
# Meanwhile, from the login node:
#
#   perftap status --job ID
#   perftap record --job ID --for 10s --label slow
#
# The windows are recorded in perftap-slurm-ID, where `perftap report` can read them.
set -euo pipefail

srun perftap run -- "$@" &
job=$!

all_ranks_are_present() {
    local status
    status=$(perftap status --job "$SLURM_JOB_ID" 2> /dev/null) && grep -q ": $SLURM_NTASKS ranks\? on" <<< "$status"
}

# `start` includes only the ranks that exist at that moment, so wait for all of them.
until all_ranks_are_present; do
    kill -0 "$job" 2> /dev/null || break
    sleep 1
done
perftap start --job "$SLURM_JOB_ID" --every 10m --for 2s --keep 100 --label routine || true

wait "$job"
