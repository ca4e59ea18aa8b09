#!/usr/bin/env bash
# Trains on Slurm's GPU nodes: one process per node, which uses all of its GPUs.
#SBATCH --job-name=jaxrl
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -euo pipefail

print_usage() {
  cat <<END
usage: sbatch --nodes=N --gpus-per-node=G $0 [OPTIONS] --config RECIPE [--config.NAME=VALUE ...]

  --module MODULE  the module to run (jaxrl.train)
  --restarts N     the maximum requeues after the time limit or a crash (10)
  --dry-run        print the command, and run nothing; needs no sbatch

PYTHON names an interpreter that has jaxrl on every node (python).
END
}
reject_arguments() { echo "slurm.sh: $* (see --help)" >&2 && exit 2; }

module=jaxrl.train restarts=10 is_dry_run=''
while (($#)); do
  case $1 in
    -h | --help) print_usage && exit ;;
    --dry-run) is_dry_run=1 && shift ;;
    --module=* | --restarts=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --module | --restarts)
      printf -v "${1#--}" %s "${2:-}"
      shift 2 || reject_arguments "$1 needs a value"
      ;;
    *) break ;;
  esac
done
(($#)) || reject_arguments "specify the trainer's arguments"
[[ $restarts =~ ^(0|[1-9][0-9]*)$ ]] ||
  reject_arguments "--restarts must be an integer"

# Without --kill-on-bad-exit=0, the first host to exit could abort the other hosts' save.
# shellcheck disable=SC2016  # Each task expands its own rank.
srun_command=(srun --ntasks-per-node=1 --cpu-bind=none --export=ALL --label --kill-on-bad-exit=0
  --wait=300 bash -c 'JAXRL_HOST_INDEX=$SLURM_PROCID exec "$@"'
  jaxrl "${PYTHON:-python}" -u -m "$module" "$@")
if [[ $is_dry_run ]]; then
  printf '%q ' JAXRL_COORDINATOR=FIRST_NODE:PORT JAXRL_HOSTS=NODES "${srun_command[@]}"
  echo && exit
fi
[[ ${SLURM_JOB_ID:-} ]] || reject_arguments "submit this script with sbatch"

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export JAXRL_COORDINATOR=${nodes%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))
export JAXRL_HOSTS=$SLURM_JOB_NUM_NODES
# If CUDA fails to start, JAX would otherwise train on the CPU instead of failing.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}

# Only the trainers get the time limit's signal. If this shell gets SIGTERM, the job was
# canceled or preempted, and Slurm decides whether to requeue it.
trap 'restarts=0' TERM
status=0
"${srun_command[@]}" || status=$?
if [[ ! $status =~ ^(0|1|2|130)$ ]] && ((${SLURM_RESTART_COUNT:-0} < restarts)); then
  echo "slurm.sh: the trainer ended with status $status; requeueing" >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
