#!/bin/sh
# Uses pipelines, subshells, traps, background jobs and exec, as real scripts do. Like hazards.c, it then
# creates the file "waiting", and ends once there is a file "go".
trap 'echo trapped' USR1
for i in $(seq 200); do echo "$i"; done | sort -n | tail -n 2
(cd / && pwd)
kill -USR1 $$
sleep 0.05 &
wait $!
exec 7> seven && echo written >&7 && cat seven
yes | head -n 1
exec sh -c ': > waiting; until [ -e go ]; do sleep 0.01; done; exit 5'
