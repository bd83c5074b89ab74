#!/usr/bin/env bash
# Install the servers that the tests start on loopback: Redis, and SeaweedFS (S3) into the given folder.
set -euo pipefail

if ! command -v redis-server >/dev/null; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
fi

if ! command -v weed >/dev/null; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "The S3 tests need SeaweedFS: put 'weed' on PATH, or install micromamba and run this again." >&2
        exit 1
    }
    "$conda" create -q -y -p "$(realpath -m "$1")" --override-channels -c conda-forge seaweedfs
fi
