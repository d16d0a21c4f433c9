#!/bin/sh
# A site's Prolog, which Slurm runs as root on each node before a job. With task-prolog.sh and
# epilog.sh it counts every job from its first moment to its last.
#
# A prolog that fails drains its node, so this one never does.
recordings=${RECORDINGS:-/var/spool/perftap}

mkdir -p "$recordings"
install -d -m 700 -o "$SLURM_JOB_UID" "$recordings/$SLURM_JOB_ID"

# A command that is there before its session is obeyed as soon as that begins.
word=/dev/shm/perftap.$SLURM_JOB_UID.slurm-$SLURM_JOB_ID
/usr/sbin/runuser -u "$SLURM_JOB_USER" -- sh -c "umask 077; echo 4 > $word"
exit 0
