#!/bin/sh
# A site's Epilog, which Slurm runs as root on each node after a job, however the job has ended. It
# writes the node's counters to NODE.json, and removes what a cancelled job has left in /dev/shm.
#
# Slurm drains a node whose epilog fails, so this script always exits with 0.
recording=${RECORDINGS:-/var/spool/perftap}/$SLURM_JOB_ID/$SLURMD_NODENAME

# The commands run as the job's user, who owns the session and its files. In them, $0 is perftap, $1 is
# the session and $2 is the recording. `kill` ends the sleeping process that prolog.sh has started.
# shellcheck disable=SC2016
/usr/sbin/runuser -u "$SLURM_JOB_USER" -- sh -c '
    "$0" stop -s "$1" > /dev/null
    kill "$(cat "$2.pid")" && rm "$2.pid"
    "$0" clean
    "$0" report "$2" --json > "$2.new" && mv "$2.new" "$2.json"
' "${PERFTAP:-/usr/local/bin/perftap}" "slurm-$SLURM_JOB_ID" "$recording"
exit 0
