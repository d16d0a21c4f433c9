#!/bin/sh
# A site's Epilog, which Slurm runs as root on each node after a job, however that has ended. It
# leaves the node's counters in NODE.json, and removes what a cancelled job has left in /dev/shm.
#
# An epilog that fails drains its node, so this one never does.
recording=${RECORDINGS:-/var/spool/perftap}/$SLURM_JOB_ID/$SLURMD_NODENAME

# All as the user, whose files these are.
# shellcheck disable=SC2016
/usr/sbin/runuser -u "$SLURM_JOB_USER" -- sh -c '"$0" clean; rm -f "$2"; "$0" report "$1" --json > "$1.new" && mv "$1.new" "$1.json"' \
    "${PERFTAP:-/usr/local/bin/perftap}" "$recording" "/dev/shm/perftap.$SLURM_JOB_UID.slurm-$SLURM_JOB_ID"
exit 0
