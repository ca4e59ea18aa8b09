#!/usr/bin/env bash
# Trains on simulated CPU devices, to test a mesh without accelerators.
set -euo pipefail

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 DEVICES --config RECIPE [--config.NAME=VALUE ...]" >&2
  exit 2
fi
export JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=$1
exec "${PYTHON:-python}" -m jaxrl.train "${@:2}"
