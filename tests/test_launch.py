"""The launch scripts against fakes, on a PATH that holds no real cloud client or downloader."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
TOKENS = {"HF_TOKEN": "hf_s3cret $'x", "WANDB_API_KEY": "wandb_s3cret"}
ARGUMENTS = [
    "--config",
    "my recipe.py",
    '--config.a=it\'s  "quoted" & \\n',
    "--config.b=$HOME $(HOME) $$ `id` $name * ~ #",
    "--config.c=two\nlines é 🙂",
    "",
    "--help",
]
SYSTEM_TOOLS = """awk bash cat cksum cp cut dirname echo env flock git grep gzip mkdir mktemp mv
nohup python3 rm sed sleep sort stat tail tar true xargs"""

# Every fake first records its arguments. `pop_line` consumes a line of a file, except the last.
PRELUDE = r"""#!/usr/bin/env bash
printf '%s\0' "${0##*/}" "$@" > "$FAKE/calls/$EPOCHREALTIME-$$"
pop_line() { mapfile -t all < "$1"; echo "$all"; ((${#all[@]} < 2)) || sed -i 1d "$1"; }
"""
FAKES = {
    "gcloud": r"""
shift 3
run_on_workers() {
  for w in 0 1; do (cd "$FAKE/tpu/$w" && HOME=$PWD "$@") || code=$?; done; exit $code
}
case $1 in
  create)
    [[ ! -e $FAKE/no-quota && ! -e $FAKE/tpu ]] || { echo "no quota" >&2; exit 1; }
    mkdir -p "$FAKE"/tpu/{0,1}; printf '%s\n' $(pop_line "$FAKE/creates") > "$FAKE/tpu/state" ;;
  list)
    printf 'pod-2\tFAILED\n'
    [[ ! -e $FAKE/tpu ]] || state=$(pop_line "$FAKE/tpu/state")
    [[ $state != offline ]] || exit 1
    [[ ! $state ]] || printf 'pod\t%s\n' "${state/,/$'\t'}" ;;
  describe) echo "message: no capacity" ;;
  delete) rm -r "$FAKE/tpu" ;;
  scp) run_on_workers cp "$2" "${3#pod:}" ;;
  ssh)
    ! grep -q SUSPEND "$FAKE/tpu/state" || exit 255
    for arg; do [[ $arg != --command=* ]] || command=${arg#*=}; done
    unset HF_TOKEN WANDB_API_KEY
    run_on_workers bash -c "${command/ -F / }" ;;
  *) exit 64 ;;
esac
""",
    "uv": r"""
[[ ! -e $FAKE/broken-install && -e code/pyproject.toml ]] || exit 1
mkdir -p venv/bin && cp "$FAKE/bin/python" venv/bin/
""",
    "python": r"""
host=${JAXRL_HOST_INDEX:-${HOME##*/}}
trap 'exit 143' TERM
env -0 > "$FAKE/env-$host"
echo "output of host $host"
next=$(pop_line "$FAKE/exits-$host")
case $next in
  SERVICE | USER) printf "%s,$next\n" SUSPENDING SUSPENDING SUSPENDED > "$FAKE/next"
    mv "$FAKE/next" "$FAKE/tpu/state"; exit 143 ;;
  hang) for _ in {1..300}; do [[ ! -e $FAKE/release ]] || exit 0; sleep 0.2; done; exit 99 ;;
  *) exit "$next" ;;
esac
""",
    "srun": r"""
while [[ $1 == -* ]]; do shift; done
max_status=0
for rank in 0 1; do
  SLURM_PROCID=$rank "$@"; code=$?; max_status=$((code > max_status ? code : max_status))
done
[[ ! -e $FAKE/canceled ]] || kill -TERM $PPID
exit $max_status
""",
    "scontrol": r"""[[ $1 != show ]] || printf 'gpu1\ngpu2\n'""",
    "kubectl": r"""[[ $1 != create ]] || cat > "$FAKE/stdin$2" """,
}


class FakeCloud:
    def __init__(self, directory, checkout):
        self.directory, self.checkout = directory, checkout
        for name in ["bin", "calls", "tmp"]:
            (directory / name).mkdir()
        for tool in SYSTEM_TOOLS.split():
            if not (executable := shutil.which(tool, path=os.defpath)):
                pytest.skip(f"needs {tool}")
            (directory / "bin" / tool).symlink_to(executable)
        for name, body in FAKES.items():
            (directory / "bin" / name).write_text(PRELUDE + body)
            (directory / "bin" / name).chmod(0o755)
        self.env = TOKENS | {
            "PATH": str(directory / "bin"),
            "FAKE": str(directory),
            "HOME": str(directory),
            "TMPDIR": str(directory / "tmp"),
        }
        self.write_lines("creates", "WAITING_FOR_RESOURCES offline PROVISIONING ACTIVE")
        self.set_exit_statuses([0], [0])

    def write_lines(self, name, *lines):
        (self.directory / name).write_text("".join(f"{line}\n" for line in lines))

    def set_exit_statuses(self, *hosts):
        for host, statuses in enumerate(hosts):
            self.write_lines(f"exits-{host}", *statuses)

    def list_calls(self, *words):
        files = sorted((self.directory / "calls").iterdir())
        calls = [file.read_text().split("\0")[:-1] for file in files]
        return [call for call in calls if all(word in call for word in words)]

    def read_environment(self, host):
        pairs = (self.directory / f"env-{host}").read_text().split("\0")[:-1]
        return dict(pair.split("=", 1) for pair in pairs)

    def start_script(self, script, *arguments):
        return subprocess.Popen(
            [self.checkout / "launch" / script, *arguments],
            env=self.env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def run_script(self, script, *arguments, expected_status=0):
        with self.start_script(script, *arguments) as process:
            try:
                output = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        assert process.returncode == expected_status, output
        assert "s3cret" not in output + str(self.list_calls())
        return output

    def run_tpu_script(self, *arguments, expected_status=0):
        return self.run_script("tpu.sh", *TPU_OPTIONS, *arguments, expected_status=expected_status)


TPU_OPTIONS = ["--zone", "z", "--project=p", "--type", "v6e-16", "--poll", "0"]
GKE_OPTIONS = ["--image", "repo/jaxrl:1", "--tpu", "v6e", "--topology", "4x4"]
TRAIN_COMMAND = ["python", "-u", "-m", "jaxrl.train", *ARGUMENTS]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A minimal git repository, so that the tests also pass when the source tree is not one."""
    directory = tmp_path_factory.mktemp("launch") / "check out"
    shutil.copytree(ROOT / "launch", directory / "launch")
    for name in ["pyproject.toml", "my recipe.py", "ignored", "removed"]:
        (directory / name).touch()
    (directory / ".gitignore").write_text("ignored\n")
    for arguments in [["init", "-q"], ["add", "pyproject.toml", "removed"]]:
        subprocess.run(["git", *arguments], cwd=directory, env={"PATH": os.defpath}, check=True)
    (directory / "removed").unlink()
    return directory


@pytest.fixture
def cloud(tmp_path, checkout):
    yield FakeCloud(tmp_path, checkout)
    (tmp_path / "release").touch()


def test_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", *(ROOT / "launch").glob("*.sh")], check=True)


@pytest.mark.parametrize("script", ["tpu.sh", "gke.sh", "slurm.sh"])
def test_manual_documents_every_option_in_help(cloud, script):
    options = set(re.findall(r"^  (--[a-z-]+)", cloud.run_script(script, "--help"), re.M))
    assert "--dry-run" in options
    manual = (ROOT / "docs/launching.md").read_text()
    assert [option for option in options if option not in manual] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tpu.sh", "specify a command"),
        ("tpu.sh --zone", "needs a value"),
        ("tpu.sh --sopt create pod", "unknown option"),
        ("tpu.sh make pod", "unknown command"),
        ("tpu.sh --type v5e-16 create pod", "v5litepod-N"),
        ("tpu.sh --type v6e-8 create pod --spot", "options go before"),
        ("tpu.sh --type v6e-8 run pod", "trainer's arguments"),
        ("tpu.sh --slices 0 create pod", "integers"),
        ("gke.sh --tpu v6e --topology 4x4 pod --config x", "--image"),
        ("gke.sh --image i --tpu v5p --topology 4x4 pod --config x", "AxBxC"),
        ("gke.sh --image i --tpu v6e --topology 4x4 --chips 3 pod --config x", "does not divide"),
        ("gke.sh --image i --tpu v6e --topology 4x4 My_Pod --config x", "specify a name"),
        ("gke.sh --image i --tpu v6e --topology 4x4 --storage 9Gi pod --config x", "--storage"),
        ("tpu.sh --type tpu7x-8 create pod", "TPU7x needs gke.sh"),
        ("slurm.sh --module", "needs a value"),
        ("slurm.sh --config x", "with sbatch"),
    ],
)
def test_script_rejects_invalid_arguments_before_any_call(cloud, line, message):
    assert message in cloud.run_script(*line.split(), expected_status=2)
    assert cloud.list_calls() == []


def test_dry_run_calls_nothing(cloud):
    output = cloud.run_tpu_script("--dry-run", "--delete", "run", "pod", *ARGUMENTS)
    assert all(f"queued-resources {verb} " in output for verb in ["create", "scp", "ssh", "delete"])
    assert "jaxrl.train --config my\\ recipe.py" in output
    for command in ["create", "install", "logs", "stop", "delete"]:
        assert cloud.run_tpu_script("--dry-run", command, "pod").startswith("gcloud ")
    output = cloud.run_script("slurm.sh", "--dry-run", *ARGUMENTS[:4])
    assert shlex.split(output)[-8:] == TRAIN_COMMAND[:8]
    assert yaml.safe_load(cloud.run_script("gke.sh", "--dry-run", *GKE_OPTIONS, "pod", *ARGUMENTS))
    assert cloud.list_calls() == []


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("--type v5litepod-16 --spot", "--runtime-version=v2-alpha-tpuv5-lite --spot"),
        ("--type v5p-32 --slices 2", "--runtime-version=v2-alpha-tpuv5 --node-count=2"),
        ("--create-flag=--network=n", "--runtime-version=v2-alpha-tpuv6e --network=n"),
    ],
)
def test_tpu_create_waits_until_active(cloud, options, flags):
    assert cloud.run_tpu_script(*options.split(), "create", "pod").endswith("pod is ACTIVE\n")
    [call] = cloud.list_calls("create")
    assert call[:6] == ["gcloud", "compute", "tpus", "queued-resources", "create", "pod"]
    assert {"--zone=z", "--project=p", *flags.split()} <= set(call)
    assert ("--spot" in call) == ("--spot" in options)
    assert ("--node-id=pod" in call) == ("--slices" not in options)


@pytest.mark.parametrize("reason", ["no quota", "no capacity"])
def test_tpu_run_exits_when_create_fails(cloud, reason):
    cloud.write_lines("creates", "PROVISIONING FAILED")
    if reason == "no quota":
        cloud.write_lines("no-quota")
    output = cloud.run_tpu_script("run", "pod", *ARGUMENTS, expected_status=1)
    assert reason in output
    assert "could not create pod" in output
    assert len(cloud.list_calls("create")) == 1
    assert cloud.list_calls("ssh") == []


def test_tpu_run_sends_code_arguments_and_tokens_to_every_worker(cloud):
    output = cloud.run_tpu_script("run", "pod", *ARGUMENTS)
    assert cloud.list_calls("jaxrl.train") == [TRAIN_COMMAND] * 2
    for host in range(2):
        assert (
            cloud.read_environment(host).items() >= (TOKENS | {"JAXRL_COORDINATOR": "auto"}).items()
        )
        job = cloud.directory / f"tpu/{host}/jaxrl-job"
        assert (job / "job.sh").stat().st_mode & 0o777 == 0o600
        assert cloud.read_environment(host)["PWD"] == str(job / "code")
        assert (job / "code/my recipe.py").exists()
        assert not (job / "code/ignored").exists()
    assert len(cloud.list_calls("uv", "./code[tpu,wandb]")) == 2
    for call in cloud.list_calls("ssh") + cloud.list_calls("scp"):
        assert {"--node=all", "--worker=all", "--zone=z"} <= set(call)
    assert "billed" in output
    assert list((cloud.directory / "tmp").iterdir()) == []


def test_tpu_run_recreates_tpu_after_preemption(cloud):
    cloud.write_lines("creates", "PROVISIONING SUSPENDED", "ACTIVE")
    cloud.set_exit_statuses([143, 0], ["SERVICE", 0])
    cloud.run_tpu_script("--spot", "--delete", "run", "pod", *ARGUMENTS)
    verbs = [call[4] for call in cloud.list_calls("gcloud") if call[4] in ("create", "delete")]
    assert verbs == ["create", "delete"] * 3
    assert cloud.list_calls("jaxrl.train")[-2:] == [TRAIN_COMMAND] * 2
    assert len(cloud.list_calls("uv", "pip")) == 4
    environment = cloud.read_environment(0)
    assert Path(environment["PWD"]).is_relative_to(environment["JAXRL_EPHEMERAL_DIRECTORY"])


@pytest.mark.parametrize(
    ("host_statuses", "status", "start_count"),
    [
        (([134], [2]), 2, 1),
        (([1], [0]), 1, 1),
        (([1], [1]), 1, 1),
        (([1, 0], [139, 0]), 0, 2),
        (([75, 0], [70, 0]), 0, 2),
        (([0], [139]), 75, 2),
        ((["hang", 0], [137, 0]), 0, 2),
    ],
)
def test_tpu_run_restarts_only_after_crash(cloud, host_statuses, status, start_count):
    cloud.set_exit_statuses(*host_statuses)
    output = cloud.run_tpu_script(
        "--restarts", "1", "run", "pod", *ARGUMENTS, expected_status=status
    )
    assert "output of host 1" in output
    assert ("restart limit" in output) == (status == 75)
    assert len(cloud.list_calls("jaxrl.train")) == 2 * start_count
    assert len(cloud.list_calls("create")) == 1


def test_tpu_run_does_not_recreate_tpu_that_user_deleted(cloud):
    cloud.set_exit_statuses([143], ["USER"])
    assert "was deleted" in cloud.run_tpu_script("run", "pod", *ARGUMENTS, expected_status=1)
    assert len(cloud.list_calls("create")) == 1


def test_tpu_run_does_not_retry_failed_install(cloud):
    cloud.write_lines("broken-install")
    assert "restart" not in cloud.run_tpu_script("run", "pod", *ARGUMENTS, expected_status=2)
    assert cloud.list_calls("jaxrl.train") == []


def test_tpu_commands_manage_job_one_at_a_time(cloud):
    cloud.set_exit_statuses(["hang"], ["hang"])
    cloud.run_tpu_script("create", "pod")
    assert "install first" in cloud.run_tpu_script("start", "pod", *ARGUMENTS, expected_status=2)
    cloud.run_tpu_script("install", "pod")
    cloud.run_tpu_script("--module", "jaxrl.check", "start", "pod", *ARGUMENTS)
    assert any(cloud.run_tpu_script("logs", "pod").count("output of host") == 2 for _ in range(200))
    assert "Stop it first" in cloud.run_tpu_script("install", "pod", expected_status=2)
    assert "another job" in cloud.run_tpu_script(
        "--delete", "run", "pod", *ARGUMENTS, expected_status=2
    )
    with cloud.start_script(
        "tpu.sh", *TPU_OPTIONS, "--module", "jaxrl.check", "run", "pod", *ARGUMENTS
    ) as run:
        assert any("already running" in line for line in run.stdout)
        cloud.run_tpu_script("stop", "pod")
        assert run.wait(timeout=120) == 143
    assert len(cloud.list_calls("jaxrl.check")) == 2
    cloud.run_tpu_script("delete", "pod")
    assert len(cloud.list_calls("delete", "--force", "--quiet")) == 1


@pytest.mark.parametrize(
    ("status", "restart_count", "is_canceled", "is_requeued"),
    [
        *[(status, 0, False, False) for status in (0, 1, 2, 130)],
        *[(status, 0, False, True) for status in (70, 75, 129, 143)],
        (137, 9, False, True),
        (137, 10, False, False),
        (143, 0, True, False),
    ],
)
def test_slurm_runs_one_process_per_node_and_requeues_after_crash(
    cloud, status, restart_count, is_canceled, is_requeued
):
    cloud.env |= {
        "SLURM_JOB_ID": "70042",
        "SLURM_JOB_NODELIST": "gpu[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_RESTART_COUNT": str(restart_count),
    }
    cloud.set_exit_statuses([0], [status])
    if is_canceled:
        cloud.write_lines("canceled")
    cloud.run_script("slurm.sh", *ARGUMENTS, expected_status=status)
    assert [call for call in cloud.list_calls() if call[0] == "python"] == [TRAIN_COMMAND] * 2
    cluster = {"JAXRL_COORDINATOR": "gpu1:20042", "JAXRL_HOSTS": "2"}
    for host in "01":
        assert (
            cloud.read_environment(host).items()
            >= (TOKENS | cluster | {"JAXRL_HOST_INDEX": host}).items()
        )
    assert cloud.list_calls("requeue") == [["scontrol", "requeue", "70042"]] * is_requeued


def submit_jobset(cloud, *options):
    cloud.run_script("gke.sh", *GKE_OPTIONS, *options, "pod", *ARGUMENTS)
    text = (cloud.directory / "stdin-f").read_text()
    assert "s3cret" not in text
    return yaml.safe_load(text)


@pytest.mark.parametrize(
    ("options", "accelerator", "host_count", "chip_count"),
    [
        ("--slices 2 --spot", "tpu-v6e-slice", 4, 4),
        ("--topology 1x1", "tpu-v6e-slice", 1, 1),
        ("--tpu v5e --topology 2x4 --chips 8", "tpu-v5-lite-podslice", 1, 8),
        ("--tpu v5p --topology 2x4x4", "tpu-v5p-slice", 8, 4),
        ("--tpu tpu7x --topology 2x2x2", "tpu7x", 2, 4),
    ],
)
def test_jobset_matches_slice_topology(cloud, options, accelerator, host_count, chip_count):
    [slices] = submit_jobset(cloud, *options.split())["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    nodes = job["template"]["spec"]["nodeSelector"]
    [trainer] = job["template"]["spec"]["containers"]
    assert slices["replicas"] == (2 if "--slices" in options else 1)
    assert job["parallelism"] == job["completions"] == host_count
    assert trainer["resources"]["limits"] == {"google.com/tpu": chip_count}
    assert nodes["cloud.google.com/gke-tpu-accelerator"] == accelerator
    assert nodes.get("cloud.google.com/gke-spot") == ("true" if "--spot" in options else None)
    # The kubelet's variable expansion.
    expanded = [
        re.sub(r"\$(\$|\(\w+\))", lambda match: match[1][0], word) for word in trainer["command"]
    ]
    assert expanded == TRAIN_COMMAND
    assert cloud.list_calls("create", "secret", trainer["envFrom"][0]["secretRef"]["name"])
    secret = (cloud.directory / "stdinsecret").read_text()
    assert secret.splitlines() == [f"{name}={value}" for name, value in TOKENS.items()]


def test_jobset_mounts_cache_volume_of_requested_size(cloud):
    jobset = submit_jobset(
        cloud, "--storage=300", "--storage-class", "fast", "--policy", "pod-policy"
    )
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    [trainer], [volume] = pod["containers"], pod["volumes"]
    claim = volume["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert (claim["resources"]["requests"], claim["storageClassName"]) == (
        {"storage": "300Gi"},
        "fast",
    )
    [mount] = trainer["volumeMounts"]
    environment = {entry["name"]: entry["value"] for entry in trainer["env"]}
    assert mount["name"] == volume["name"]
    assert Path(environment["HF_HOME"]).is_relative_to(mount["mountPath"])
    assert trainer["resources"]["requests"] == {"ephemeral-storage": "10Gi"}
    assert pod["nodeSelector"]["cloud.google.com/placement-policy-name"] == "pod-policy"


def test_jobset_matches_schema(cloud):
    # Kubeflow generates these models from the OpenAPI schemas of JobSet and Kubernetes.
    schema = pytest.importorskip("kubeflow_trainer_api.models").JobsetV1alpha2JobSet

    def is_valid(jobset):
        # A wrong type or a missing field raises, and an unknown field is dropped.
        return schema.from_dict(jobset).to_dict() == jobset

    jobset = submit_jobset(cloud, "--slices", "2", "--spot")
    assert is_valid(jobset)
    assert not is_valid(json.loads(json.dumps(jobset).replace("envFrom", "envfrom")))
    jobset["spec"]["failurePolicy"]["maxRestarts"] = "10"
    with pytest.raises(ValueError, match="valid integer"):
        is_valid(jobset)


def test_image_contains_only_allowlisted_paths():
    dockerfile = (ROOT / "launch/Dockerfile").read_text()
    copied = {
        path for line in re.findall(r"^COPY (.*) ", dockerfile, re.M) for path in line.split()
    }
    rules = (ROOT / "launch/Dockerfile.dockerignore").read_text().split()
    assert rules[0] == "*"
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / path).exists() for path in copied)
    assert not re.search(r"^(ARG|ENV|ADD) ", dockerfile, re.M)


def test_simulate_script_passes_arguments_unchanged():
    Path("python").write_text('#!/bin/sh\nprintf "%s\\n" "$JAX_NUM_CPU_DEVICES" "$@"')
    Path("python").chmod(0o755)
    command = [ROOT / "launch/simulate.sh", "4", ARGUMENTS[3]]
    output = subprocess.check_output(command, env=os.environ | {"PYTHON": "./python"}, text=True)
    assert output.splitlines() == ["4", "-m", "jaxrl.train", ARGUMENTS[3]]


def test_local_script_passes_arguments_unchanged():
    command = [ROOT / "launch/local.sh", "--dry-run", "2", *ARGUMENTS[:4]]
    output = subprocess.check_output(
        command, env=os.environ | {"PYTHON": sys.executable}, text=True
    )
    first, second = map(shlex.split, output.splitlines())
    assert "JAXRL_HOST_INDEX=0" in first
    assert "JAXRL_HOST_INDEX=1" in second
    assert first[-6:] == second[-6:] == ["-m", "jaxrl.train", *ARGUMENTS[:4]]
