"""Checks that a recipe is exact on this hardware, and estimates whether it fits in memory."""

import argparse
import importlib.metadata
import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

import jax

from jaxrl import cli
from jaxrl.backends.devices import detect_device
from jaxrl.config.loader import build_config
from jaxrl.config.schema import Config
from jaxrl.distributed import multihost
from jaxrl.distributed.mesh import create_mesh
from jaxrl.errors import TransientError, UsageError
from jaxrl.models import tiny
from jaxrl.models.presets import MODEL_PRESETS
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.planning.mesh_report import Topology, build_memory_report, parse_slice_name
from jaxrl.planning.parity import ParityChecker
from jaxrl.planning.plan import plan_run

log = logging.getLogger("jaxrl")
# With these settings, the gradient pass compares every token, with no tolerance.
_STRICT_SETTINGS = {
    "algo": {"minibatches": 1, "epochs": 1},
    "mismatch": {"tolerance": 0, "check_all": False},
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print a report to attach to a bug")
    parser.add_argument("--slice", help="only estimate memory, for hardware like v5e-16 or h100-8")
    config = build_config(cli.parse_config("jaxrl.check", __doc__, argv, parser), _STRICT_SETTINGS)
    options = parser.parse_known_args(argv)[0]

    report: dict[str, Any]
    if options.slice:
        topology, report = parse_slice_name(options.slice), {"slice": options.slice}
    else:
        multihost.initialize_distributed()
        device = detect_device(create_mesh(config.mesh))
        topology = Topology(device, jax.device_count(), jax.local_device_count())
        report = _describe_environment()
    needs_weights = not (options.slice or config.model.random_weights)
    pretrained = _load_pretrained(config.model.name, needs_weights).apply_data_settings(config.data)
    memory = build_memory_report(config, pretrained.model_config, topology)
    results: dict[str, str] = {}
    report |= {"architecture": repr(pretrained.model_config), "memory": memory, "checks": results}
    is_printing = multihost.is_primary() and not options.json
    if is_printing:
        print(_format_memory(memory), flush=True)
    if memory["fits"] and not options.slice:
        plan = plan_run(
            config, pretrained, config.data.max_prompt_tokens, bool(config.rollout.tools)
        )
        multihost.validate_agreement({"config": config} | plan.host_invariants)
        checker = ParityChecker(plan)
        for name, error in checker.run_checks():
            results[name] = error or "equal"
            if is_printing:
                print(f"{name}: {f'DIFFERENT: {error}' if error else 'equal'}", flush=True)
        weights = "the model's" if needs_weights and pretrained.has_weights else "random"
        report |= plan.hardware | {"weights": weights, "tokens_equal": checker.equal_token_count}
    report["passed"] = memory["fits"] and set(results.values()) <= {"equal"}
    if options.json and multihost.is_primary():
        print(json.dumps(report | {"config": _get_shareable_settings(config)}, indent=2))
    if not report["passed"]:
        if results:
            log.error("Try model.kernels=portable, and attach the --json output to a bug report.")
        sys.exit(1)


def _load_pretrained(name: str, needs_weights: bool) -> PretrainedModel:
    if name in MODEL_PRESETS and not needs_weights:
        return PretrainedModel.from_preset(name)
    try:
        return PretrainedModel.from_name(name)
    except (UsageError, TransientError) as error:
        if name not in MODEL_PRESETS:
            raise
        log.warning("%s\nContinuing with random weights of its shape.", error)
        return PretrainedModel.from_preset(name)


def _describe_environment() -> dict[str, Any]:
    packages = ("jaxrl", "jax", "jaxlib", "flax")
    return {
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "platform": jax.devices()[0].client.platform_version,
        "hosts": multihost.get_host_count(),
        "devices": jax.device_count(),
    }


def _format_memory(memory: dict[str, Any]) -> str:
    def format_flags(estimate: dict[str, Any]) -> str:
        return " ".join(f"--config.mesh.{axis}={size}" for axis, size in estimate["mesh"].items())

    text = (
        f"With {format_flags(memory)}, a device needs about {memory['rollout_gib']} GiB to sample "
        f"({memory['slots']} slots in all) and {memory['update_gib']} GiB to update, of its "
        f"{memory['device_gib']} GiB. It {'fits' if memory['fits'] else 'does not fit'}."
    )
    if not (suggested := memory["suggested"]):
        return f"{text} No other mesh fits either: use more devices, or shorter episodes."
    return text if suggested["mesh"] == memory["mesh"] else f"{text} Use {format_flags(suggested)}"


def _get_shareable_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that affect the numerics, without paths, which may be private."""
    sections = {
        n: getattr(config, n).to_dict() for n in ("model", "rollout", "algo", "optim", "mesh")
    }
    del sections["rollout"]["tools"]
    if config.model.name not in (*MODEL_PRESETS, *tiny.NAMES):
        del sections["model"]["name"]
    return sections


if __name__ == "__main__":
    cli.run_command(main)
