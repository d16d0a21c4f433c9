#!/bin/sh
# A site's Epilog, which Slurm runs as root on each node after a job, however that has ended. It
# leaves the node's counters in NODE.json, and removes what a cancelled job has left in /dev/shm.
#
# An epilog that fails drains its node, so this one never does.
recording=${RECORDINGS:-/var/spool/perftap}/$SLURM_JOB_ID/$SLURMD_NODENAME

# All as the user, whose files these are.
# shellcheck disable=SC2016
/usr/sbin/runuser -u "$SLURM_JOB_USER" -- sh -c '
    "$0" stop -s "$1" > /dev/null
    kill "$(cat "$2.pid")" && rm "$2.pid"
    "$0" clean
    "$0" report "$2" --json > "$2.new" && mv "$2.new" "$2.json"
' "${PERFTAP:-/usr/local/bin/perftap}" "slurm-$SLURM_JOB_ID" "$recording"
exit 0
