#!/usr/bin/env bash
# Sends each window of a session to Pyroscope as it closes, until the session ends.
#
#   pyroscope.sh http://localhost:4040 'api{env=prod}' -s api
#
# The arguments are the server, the application's name with any labels, and options of `perftap export`.
# curl takes credentials and headers such as X-Scope-OrgID from its own configuration file.
set -euo pipefail

if [ $# -lt 2 ]; then
    echo "usage: $0 SERVER NAME [OPTIONS OF perftap export]" >&2
    exit 2
fi
server=${1%/}
name=$2
shift 2

# The name goes into a URL, in which all but a few characters must be written in hexadecimal.
encoded_name=$(printf %s "$name" | od -An -v -tx1 | tr -d '\n' | tr ' ' %)

spool=$(mktemp -d)
trap 'rm -rf "$spool"' EXIT

# perftap prints the name of each file once that is whole.
perftap export "$@" --follow --format pprof -o "$spool/{window}-{start}-{end}" | {
    status=0
    while read -r file; do
        IFS=- read -r window start end <<< "${file##*/}"
        url="$server/ingest?format=pprof&spyName=perftap&name=$encoded_name&from=$start&until=$end"
        if ! curl --silent --show-error --fail --max-time 60 --retry 5 --retry-connrefused --output /dev/null \
            --header 'Content-Type: application/octet-stream' --data-binary "@$file" "$url"; then
            echo "window $((10#$window)) was not sent; it is still in the recording" >&2
            status=1
        fi
        rm "$file"
    done
    exit "$status"
}
