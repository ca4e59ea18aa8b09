#!/usr/bin/env bash
# Trains with several processes on loopback, to test a multi-host job on one machine.
set -euo pipefail

usage="usage: $0 [--dry-run] PROCESSES --config RECIPE [--config.NAME=VALUE ...]
Each process gets JAX_NUM_CPU_DEVICES simulated devices (1). MODULE selects the module (jaxrl.train)."
[[ ${1:-} == --help ]] && echo "$usage" && exit
is_dry_run=
[[ ${1:-} == --dry-run ]] && is_dry_run=1 && shift
[[ ${1:-} =~ ^[1-9][0-9]*$ ]] || { echo "$usage" >&2 && exit 2; }

python=${PYTHON:-python}
port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
pids=()
for ((index = 0; index < $1; index++)); do
  command=(env JAX_PLATFORMS=cpu "JAXRL_COORDINATOR=127.0.0.1:$port" "JAXRL_HOSTS=$1"
    "JAXRL_HOST_INDEX=$index" "$python" -m "${MODULE:-jaxrl.train}" "${@:2}")
  if [[ $is_dry_run ]]; then
    printf '%q ' "${command[@]}" && echo
  else
    "${command[@]}" &
    pids+=($!)
  fi
done

trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' INT TERM HUP
max_status=0
for pid in "${pids[@]}"; do
  # A signal ends `wait` early, while the process is still saving.
  until wait "$pid" && status=0 || status=$? && ! kill -0 "$pid" 2>/dev/null; do :; done
  ((status > max_status)) && max_status=$status
done
exit "$max_status"
