#!/bin/sh
# A site's TaskProlog, which Slurm runs as the user before each task. Slurm adds the variables that it
# prints to the task's environment, so the task gets an agent in the session that prolog.sh has begun.
library=$("${PERFTAP:-/usr/local/bin/perftap}" lib-path) || exit 0

echo "export LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}$library"
echo "export PERFTAP_SESSION=slurm-$SLURM_JOB_ID"
