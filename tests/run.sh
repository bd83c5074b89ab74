#!/usr/bin/env bash
# Runs the tests as two pytest processes side by side, each with these arguments. The halves take about as long
# as each other, and tests/server stays in one so that its servers start once.
set -uo pipefail
cd "$(dirname "$0")/.."

half() {
    local name=$1
    shift
    pytest -q "$@" 2>&1 | sed -u "s/^/[$name] /"
    local status=$?
    [ $status = 0 ] || [ $status = 5 ] # 5: the arguments select nothing in this half
}

# Ctrl-C does not reach a shell's background jobs, so the halves run as one pipeline, whose status is that of both.
{
    half server tests/server tests/release "$@" >&3 |
        half rest tests --ignore tests/server --ignore tests/release "$@"
} 3>&1
