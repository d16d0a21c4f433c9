#!/bin/sh
# A site's Prolog, which Slurm runs as root on each node before a job. With task-prolog.sh and
# epilog.sh, it counts the events of every job from beginning to end.
#
# Slurm drains a node whose prolog fails, so this script always exits with 0.
recordings=${RECORDINGS:-/var/spool/perftap}

mkdir -p "$recordings"
install -d -m 700 -o "$SLURM_JOB_UID" "$recordings/$SLURM_JOB_ID"

# A session ends with its last process, so a process that only sleeps keeps it open between the job's steps.
# In these commands, $0 is perftap, $1 is the session and $2 is the recording.
# shellcheck disable=SC2016
/usr/sbin/runuser -u "$SLURM_JOB_USER" -- sh -c '
    setsid sleep infinity &
    echo $! > "$2.pid"
    "$0" attach -s "$1" -o "$2" -F 0 $! && "$0" start -s "$1"
' "${PERFTAP:-/usr/local/bin/perftap}" "slurm-$SLURM_JOB_ID" "$recordings/$SLURM_JOB_ID/$SLURMD_NODENAME" > /dev/null 2>&1
exit 0
