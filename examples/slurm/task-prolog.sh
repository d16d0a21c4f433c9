#!/bin/sh
# A site's TaskProlog, which Slurm runs as the user before each task. What it prints sets the task's variables.
library=$("${PERFTAP:-/usr/local/bin/perftap}" lib-path) || exit 0

echo "export LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}$library"
echo "export PERFTAP_SESSION=slurm-$SLURM_JOB_ID"
