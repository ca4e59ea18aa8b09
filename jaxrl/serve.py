"""Serves a model, an export or a run over JetStream's gRPC protocol."""

import argparse
import contextlib
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrl import cli
from jaxrl.config.loader import build_config
from jaxrl.distributed import signals
from jaxrl.errors import UsageError
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.planning.compilation import compile_programs
from jaxrl.planning.plan import RunPlan, plan_inference
from jaxrl.policy import Policy
from jaxrl.run import history, storage

DECODE_STEPS_PER_CALL = 8  # between polls of the request queue, and so in each response chunk
# These replace a run's settings, which were chosen for the hardware that trained it.
_DEFAULT_SETTINGS = {
    "model.kernels": "auto",
    "rollout.slots": 0,
    "mesh": {"data": 1, "fsdp": -1, "tensor": 1},
}
# Each request has its own prompt, and pages for its longest completion.
_FIXED_SETTINGS = {"rollout": {"group_size": 1, "cache_tokens": 0}}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m jaxrl.serve",
        description=__doc__,
        epilog="--config.NAME=VALUE sets eval.temperature, eval.max_new_tokens, "
        "data.max_prompt_tokens, rollout.slots, model.dtype or the mesh.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="an export, a hub id or a run directory")
    parser.add_argument("--step", help="of a run: a checkpointed step, best or last (default)")
    parser.add_argument("--host", default="127.0.0.1", help="the server has no authentication")
    parser.add_argument("--port", type=int, default=9000, help="0 selects a free port")
    arguments, remaining_arguments = parser.parse_known_args(argv)
    overrides = cli.parse_overrides(remaining_arguments)
    if not 0 <= arguments.port < 2**16:
        raise UsageError(f"--port must be from 0 to 65535, not {arguments.port}.")
    if not importlib.util.find_spec("jetstream"):
        raise UsageError('Serving needs JetStream. In a clone of jaxrl: pip install ".[serve]"')
    plan, policy = load(arguments.model, arguments.step, overrides)
    compile_programs(plan.trace_programs())

    from jaxrl.serving.engine import Engine
    from jaxrl.serving.service import Service, start_server

    service = Service(Engine((plan, policy), DECODE_STEPS_PER_CALL))
    with start_server(service, arguments.host, arguments.port) as address:
        print(f"Serving {arguments.model} on {address}", flush=True)
        with contextlib.suppress(KeyboardInterrupt), signals.handle_signals():
            service.run_decode_loop()


def load(
    model: str, step: str | None = None, overrides: Mapping[str, Any] | None = None
) -> tuple[RunPlan, Policy]:
    """Loads the argument of `serving.engine.Engine`. A run directory supplies its own settings."""
    checkpoint, settings = None, build_config({"model.name": model})
    if step or (storage.resolve_path(model) / "run.json").exists():
        checkpoint = history.find_checkpoint(model, step or "last")
        settings = history.load_run_config(checkpoint.run_dir)
    max_slots = {"rollout.prompts": 64 if jax.default_backend() == "cpu" else 1024}
    config = build_config(settings, _DEFAULT_SETTINGS, max_slots, overrides or {}, _FIXED_SETTINGS)
    if checkpoint:
        pretrained = history.load_run_model(checkpoint.run_dir, config.model.name)
    else:
        pretrained = PretrainedModel.from_name(config.model.name)
    pretrained = pretrained.apply_data_settings(config.data)
    plan = plan_inference(config, pretrained, config.data.max_prompt_tokens, checkpoint)
    return plan, plan.load_policy(checkpoint)


if __name__ == "__main__":
    cli.run_command(main)
