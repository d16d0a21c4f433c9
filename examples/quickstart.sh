#!/usr/bin/env bash
# Builds perftap, runs xz under it, takes two windows and reports them.
# To skip the build, set PERFTAP to the path of a perftap that is already built.
set -euo pipefail

for tool in xz ${PERFTAP:-cargo cc}; do
    if ! command -v "$tool" > /dev/null; then
        echo "$tool is missing: this needs Rust (https://rustup.rs), a C compiler and xz" >&2
        exit 1
    fi
done

if [ -z "${PERFTAP:-}" ]; then
    cd "$(dirname "$0")/.."
    cargo build --release --locked -p perftap
    PERFTAP=$(realpath "${CARGO_TARGET_DIR:-target}/release/perftap")
fi

# Runs perftap, after printing the command as you would type it.
perftap() {
    echo "\$ perftap $*" >&2
    "$PERFTAP" "$@"
}

work=$(mktemp -d)
session=demo-$$
job=
clean_up() {
    if [ -n "$job" ]; then kill "$job"; fi
    rm -rf "$work"
}
trap clean_up EXIT

echo "\$ seq 1000000000 | perftap run -s $session -o $work -- xz -T2 > /dev/null &" >&2
seq 1000000000 | "$PERFTAP" run -s "$session" -o "$work" -- xz -T2 > /dev/null &
job=$!

perftap start -s "$session" --label warm
sleep 1
perftap stop -s "$session" > /dev/null
perftap record -s "$session" --label steady --for 2s > /dev/null
perftap exit -s "$session"
perftap report "$work"
