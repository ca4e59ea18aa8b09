#!/usr/bin/env bash
# Trains on GKE's TPUs: renders jobset.yaml, and submits it to kubectl's current context.
set -euo pipefail

print_usage() {
  cat <<END
usage: $0 [OPTIONS] NAME --config RECIPE [--config.NAME=VALUE ...]

  --image IMAGE    an image built from launch/Dockerfile; required
  --tpu TPU        v5e, v5p, v6e or tpu7x; required
  --topology AxB   the chips of one slice, such as 4x4 or 2x2x4; required
  --chips N        chips per host (4, or all chips of a smaller slice)
  --slices N       the number of slices (1)
  --spot           use Spot nodes
  --storage GIB    the size of each host's volume for the model and data (200)
  --storage-class NAME  that volume's StorageClass (dynamic-rwo)
  --policy NAME    the workload policy of a multi-host tpu7x slice that GKE provisions
  --account NAME   the Kubernetes service account, which needs access to run_dir (default)
  --module MODULE  the module to run (jaxrl.train)
  --restarts N     the maximum restarts after a preemption or a crash (10)
  --dry-run        print the JobSet, and submit nothing
END
}
reject_arguments() { echo "gke.sh: $* (see --help)" >&2 && exit 2; }

image='' tpu='' topology='' chips='' slices=1 spot='' account=default module=jaxrl.train
restarts=10 is_dry_run='' storage=200 storage_class=dynamic-rwo policy=''
while [[ ${1:-} == -* ]]; do
  case $1 in
    -h | --help) print_usage && exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --spot) spot=1 && shift ;;
    --dry-run) is_dry_run=1 && shift ;;
    --image | --tpu | --topology | --chips | --slices | --account | --module | --restarts | \
      --storage | --storage-class | --policy)
      option=${1#--}
      printf -v "${option//-/_}" %s "${2:-}"
      shift 2 || reject_arguments "$1 needs a value"
      ;;
    *) reject_arguments "unknown option $1" ;;
  esac
done
name=${1:-} positive_integer='[1-9][0-9]*'
[[ $name =~ ^[a-z][-a-z0-9]*$ && $# -gt 1 ]] ||
  reject_arguments "specify a name in a-z, 0-9 and -, then the trainer's arguments"
[[ $image ]] || reject_arguments "specify --image"
case $tpu in
  v5e) accelerator=tpu-v5-lite-podslice shape=AxB ;;
  v5p) accelerator=tpu-v5p-slice shape=AxBxC ;;
  v6e) accelerator=tpu-v6e-slice shape=AxB ;;
  tpu7x | TPU7x | v7x | 7x) accelerator=tpu7x shape=AxBxC ;;
  *) reject_arguments "--tpu must be v5e, v5p, v6e or tpu7x" ;;
esac
[[ $topology =~ ^${shape//[ABC]/$positive_integer}$ ]] ||
  reject_arguments "the --topology of a $tpu is $shape"
chip_count=$((${topology//x/*}))
chips=${chips:-$((chip_count < 4 ? chip_count : 4))}
[[ "$chips $slices $storage $restarts" =~ ^($positive_integer\ ){3}(0|$positive_integer)$ ]] ||
  reject_arguments "--chips, --slices, --storage and --restarts must be integers"
((chip_count % chips == 0)) ||
  reject_arguments "$topology does not divide into hosts of $chips chips"

# shellcheck disable=SC2016  # The dollar signs are for Kubernetes, not for this shell.
jobset=$(python3 -c '
import json, string, sys
name, image, account, accelerator, topology, spot, storage, storage_class, policy = sys.argv[1:10]
arguments = sys.argv[10:]
values = dict(zip(["hosts", "chips", "slices", "restarts"], map(int, arguments)))
nodes = {"tpu-accelerator": accelerator, "tpu-topology": topology, "spot": spot and "true"}
values.update(name=name, image=image, account=account, secret=name + "-tokens")
values["nodes"] = {"cloud.google.com/gke-" + key: value for key, value in nodes.items() if value}
if policy:
    values["nodes"]["cloud.google.com/placement-policy-name"] = policy
values.update(storage=storage + "Gi", storage_class=storage_class)
# Kubernetes expands $(NAME) in a command, and reads $$ as one $.
values["command"] = [word.replace("$", "$$") for word in arguments[4:]]
quoted = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
print(string.Template(sys.stdin.read()).substitute(quoted))
' "$name" "$image" "$account" "$accelerator" "$topology" "$spot" "$storage" "$storage_class" \
  "$policy" $((chip_count / chips)) "$chips" "$slices" "$restarts" \
  python -u -m "$module" "${@:2}" <"$(dirname "$0")/jobset.yaml")
if [[ $is_dry_run ]]; then printf '%s\n' "$jobset" && exit; fi

if [[ ${HF_TOKEN:-}${WANDB_API_KEY:-} ]]; then
  kubectl delete secret "$name-tokens" --ignore-not-found
  for token in HF_TOKEN WANDB_API_KEY; do
    [[ -z ${!token:-} ]] || printf '%s=%s\n' "$token" "${!token}"
  done | kubectl create secret generic "$name-tokens" --from-env-file=/dev/stdin
fi
# Not apply, which would succeed and do nothing if a finished JobSet had this name.
kubectl create -f - <<<"$jobset"
