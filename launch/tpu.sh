#!/usr/bin/env bash
# Trains on Cloud TPU, through a queued resource.
# shellcheck disable=SC2016  # Commands in single quotes are for the workers' shells.
set -euo pipefail

print_usage() {
  cat <<END
usage: $0 [OPTIONS] COMMAND NAME [--config RECIPE --config.NAME=VALUE ...]

  run      create, install and start, and again after a preemption or a crash
  create   request the TPU, and wait until it is active
  install  copy this checkout to every worker, and install it
  start    start the trainer on every worker, and return
  logs     follow the workers' output
  stop     ask the trainer to save and exit
  delete   delete the TPU and its request

  --type TYPE         v5litepod-N, v5p-N or v6e-N; create and run need it
  --zone ZONE, --project PROJECT    by default, those of gcloud's configuration
  --slices N          the number of slices of that type (1)
  --spot              use Spot VMs
  --create-flag FLAG  an additional flag for gcloud's create; may be repeated
  --ssh-flag FLAG     the same for its ssh and scp
  --module MODULE     the module to run (jaxrl.train)
  --restarts N        the maximum restarts by run (10)
  --poll SECONDS      the polling interval (30)
  --delete            delete the TPU when run ends, even if the trainer failed
  --dry-run           print the commands, and run none
END
}
log_message() { echo "tpu.sh: $*" >&2; }
reject_arguments() { log_message "$* (see --help)" && exit 2; }

type='' slices=1 module=jaxrl.train restarts=10 poll=30 delete='' spot='' is_dry_run=''
common_flags=(--quiet) create_flags=() ssh_flags=(--node=all --worker=all)
while [[ ${1:-} == -* ]]; do
  case $1 in
    -h | --help) print_usage && exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --spot) create_flags+=(--spot) && spot=1 && shift && continue ;;
    --delete) delete=1 && shift && continue ;;
    --dry-run) is_dry_run=1 && shift && continue ;;
    --zone | --project) common_flags+=("$1=${2:-}") ;;
    --create-flag) create_flags+=("${2:-}") ;;
    --ssh-flag) ssh_flags+=("${2:-}") ;;
    --type | --slices | --module | --restarts | --poll) printf -v "${1#--}" %s "${2:-}" ;;
    *) reject_arguments "unknown option $1" ;;
  esac
  shift 2 || reject_arguments "$1 needs a value"
done
command=${1:-} name=${2:-}
[[ $name =~ ^[a-z][-a-z0-9]*$ ]] ||
  reject_arguments "specify a command, then a name in a-z, 0-9 and -"
[[ "$slices $restarts $poll" =~ ^[1-9][0-9]*( (0|[1-9][0-9]*)){2}$ ]] ||
  reject_arguments "--slices, --restarts and --poll must be integers"
shift 2
case $command in
  run | start) (($#)) || reject_arguments "$command needs the trainer's arguments" ;;
  create | install | logs | stop | delete)
    ((!$#)) || reject_arguments "options go before the command"
    ;;
  *) reject_arguments "unknown command $command" ;;
esac
case $type in
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  *) [[ $command != run && $command != create ]] ||
    reject_arguments "--type must be v5litepod-N (v5e), v5p-N or v6e-N. TPU7x needs gke.sh" ;;
esac
train_command=$(printf '%q ' ../venv/bin/python -u -m "$module" "$@")
job_id=$(cksum <<<"$train_command" | cut -d ' ' -f 1)
temp_dir=$(mktemp -d)
trap 'rm -rf "$temp_dir"' EXIT

call_gcloud() {
  set -- gcloud compute tpus queued-resources "$@" "${common_flags[@]}"
  if [[ $is_dry_run ]]; then printf '%q ' "$@" && echo; else "$@"; fi
}
run_on_workers() {
  call_gcloud ssh "$name" "${ssh_flags[@]}" \
    --command="mkdir -p -m 700 jaxrl-job && cd jaxrl-job || exit; $1"
}
copy_to_workers() { call_gcloud scp "$temp_dir/$1" "$name:jaxrl-job/$1" "${ssh_flags[@]}"; }
# A job holds the lock while it runs, so a reboot leaves no stale state.
require_idle='exec 9>lock; flock -n 9 ||
  { echo "A job is running here. Stop it first." >&2; exit 2; };'

# Unlike describe, list distinguishes an absent request (no output) from a failed call.
get_state() {
  [[ $is_dry_run ]] ||
    call_gcloud list '--format=value(name.basename(),state.state,state.stateInitiator)' |
    awk -v name="$name" '$1 == name { print $2 ($2 ~ /SUSPEND/ && $3 == "USER" ? "_BY_USER" : "") }'
}

# Returns 1 if the request failed, and 75 if a retry may succeed.
create_tpu() {
  local state previous_state='' nodes=--node-id=$name
  ((slices == 1)) || nodes=--node-count=$slices
  while state=$(get_state) || return; [[ $state == SUSPENDING* || $state == DELETING ]]; do
    sleep "$poll"
  done
  if [[ $state == SUSPENDED* || $state == FAILED ]]; then
    call_gcloud delete "$name" --force || return
    state=''
  fi
  if [[ $state ]]; then
    log_message "using the request $name that already exists"
  else
    call_gcloud create "$name" "$nodes" --accelerator-type="$type" --runtime-version="$runtime" \
      ${create_flags[@]+"${create_flags[@]}"} ||
      { log_message "could not create $name" && return 1; }
  fi
  until [[ $is_dry_run ]]; do
    state=$(get_state) || state=unknown
    [[ $state == "$previous_state" ]] || log_message "$name is ${state:-deleted}"
    case $state in
      ACTIVE) break ;;
      SUSPENDING | SUSPENDED) return 75 ;;
      FAILED | DELETING | *_BY_USER | '')
        call_gcloud describe "$name" '--format=yaml(state)' >&2
        log_message "could not create $name" && return 1
        ;;
    esac
    previous_state=$state
    sleep "$poll"
  done
}

archive_checkout() (
  cd "$(dirname "$0")/.."
  git ls-files -z --cached --others --exclude-standard |
    while IFS= read -r -d '' file; do [[ ! -e $file ]] || printf '%s\0' "$file"; done |
    tar -czf "$temp_dir/code.tgz" --null -T -
)

install_package() {
  run_on_workers "$require_idle" && copy_to_workers code.tgz &&
    run_on_workers 'PATH=$PWD/bin:$PATH;
    command -v uv >/dev/null || curl -LsSf https://astral.sh/uv/install.sh |
      env UV_INSTALL_DIR="$PWD/bin" UV_NO_MODIFY_PATH=1 sh;
    mkdir -p code && rm -rf code/jaxrl code/configs && tar -xzf code.tgz -C code &&
    uv venv --quiet --allow-existing --python 3.14 venv &&
    uv pip install --quiet --python venv -c code/requirements.lock -e "./code[tpu,wandb]" || exit 2'
}

# Tokens and arguments are sent in a private file, so no process list or remote shell sees them.
start_job() {
  (
    umask 077
    for token in HF_TOKEN WANDB_API_KEY; do
      [[ -z ${!token:-} ]] || printf 'export %s=%q\n' "$token" "${!token}"
    done >"$temp_dir/job.sh"
    # The trainer rejects a run_dir that the deletion or a preemption would erase.
    [[ -z $delete$spot ]] || echo 'export JAXRL_EPHEMERAL_DIRECTORY=$PWD' >>"$temp_dir/job.sh"
    printf '%s\n' "(cd code && JAXRL_COORDINATOR=auto exec $train_command) 9>&- &" \
      'echo $! >pid; wait $!; code=$?; [ -e status ] || echo $code >status' >>"$temp_dir/job.sh"
  )
  [[ -z $is_dry_run ]] || echo "# job.sh runs: JAXRL_COORDINATOR=auto $train_command"
  run_on_workers "$require_idle"' [ -d venv ] || { echo "Run install first." >&2; exit 2; }' &&
    copy_to_workers job.sh &&
    run_on_workers "$require_idle rm -f status pid; echo $job_id >id
      nohup bash job.sh >>log 2>&1 </dev/null &"
}

# Prints one line per worker: "running" and its job, an exit status, "stopped" or "lost".
get_worker_statuses() {
  run_on_workers 'if flock -n -s lock true; then s=$(cat status || echo lost)
    else s="running $(cat id)"; fi
    echo "jaxrl-status $s"' 2>/dev/null | sed -n 's/^jaxrl-status //p'
}

# Returns the job's status, or 75 if it should restart.
monitor_job() {
  local state statuses unhealthy_poll_count=0
  while ((unhealthy_poll_count < 20)) && sleep "$poll"; do
    state=$(get_state) || continue
    case $state in
      ACTIVE) ;;
      DELETING | *_BY_USER | '') log_message "$name was deleted" && return 1 ;;
      *) log_message "$name is $state" && return 75 ;;
    esac
    statuses=$(get_worker_statuses) || statuses+=$'\nunreachable'
    if grep -qv ^running <<<"$statuses"; then
      unhealthy_poll_count=$((unhealthy_poll_count + 1))
    else
      unhealthy_poll_count=0
    fi
    grep -qE '^(running|unreachable|$)' <<<"$statuses" || break
  done
  # A process that still runs 20 polls after another one has ended is hung.
  run_on_workers 'flock -n -s lock true || { kill -KILL "$(cat pid)"; flock -w 60 lock true; }
    tail -n 20 log' >&2
  log_message "the workers ended with: $(sort -u <<<"$statuses" | xargs)"
  grep -qvx 0 <<<"$statuses" || return 0
  grep -qx stopped <<<"$statuses" && return 143
  grep -qx 2 <<<"$statuses" && return 2
  # The trainer returns status 1 on all hosts. If another host crashed, that is the cause.
  grep -qvxE '0|1' <<<"$statuses" || return 1
  return 75
}

run_attempt() {
  create_tpu || return
  local running
  running=$(get_worker_statuses | grep ^running | sort -u)
  if [[ $running == "running $job_id" ]]; then
    log_message "this job is already running"
  elif [[ $running ]]; then
    delete=''
    log_message "another job is running on $name. Stop it first." && return 2
  else
    # Any failure but status 2 from a worker may be a preemption that the state does not show yet.
    { install_package && start_job; } || { (($? == 2)) && return 2 || return 75; }
  fi
  [[ $is_dry_run ]] || monitor_job
}

run_with_restarts() {
  local code state restart_count=0
  archive_checkout # Once, so that a restart does not include later edits.
  while code=0 && { run_attempt || code=$?; } && ((code == 75)); do
    ((restart_count++ < restarts)) ||
      { log_message "reached the restart limit of $restarts" && break; }
    log_message "restart $restart_count of $restarts"
    sleep "$poll"
    # A deletion can stop the trainers before `monitor_job` sees the new state.
    if state=$(get_state) && [[ $state =~ ^(DELETING|.*_BY_USER)?$ ]]; then
      log_message "$name was deleted" && code=1 && break
    fi
  done
  if [[ $delete ]]; then
    call_gcloud delete "$name" --force || log_message "could not delete $name"
  elif [[ $(get_state) ]]; then
    log_message "$name still exists, and is billed while active until you delete it"
  fi
  exit "$code"
}

case $command in
  install) archive_checkout; install_package ;;
  logs) run_on_workers 'tail -n 100 -F log' ;;
  stop)
    run_on_workers 'flock -n -s lock true || { echo stopped >status; kill -TERM "$(cat pid)"; }'
    ;;
  delete) call_gcloud delete "$name" --force ;;
  create) create_tpu ;;
  start) start_job ;;
  run) run_with_restarts ;;
esac
