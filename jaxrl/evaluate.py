"""Evaluates a model, or a checkpoint of its run, on data.eval, and prints one JSON object."""

import argparse
import json
from collections.abc import Sequence

from jaxrl import cli
from jaxrl.config.schema import Config
from jaxrl.data.sources import select_evaluation_source
from jaxrl.distributed import multihost
from jaxrl.errors import UsageError
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.planning.plan import plan_inference
from jaxrl.rollouts import RolloutCollector
from jaxrl.run import evaluation, history, resume, storage
from jaxrl.run.checkpoints import Checkpoint, get_latest_step
from jaxrl.run.metrics import replace_non_finite
from jaxrl.task import Task


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--step",
        help="a checkpointed step of run_dir, best, last, or 0 for the weights of model.name. "
        "The default is the last, if run_dir has trained model.name",
    )
    config = cli.parse_config("jaxrl.evaluate", __doc__, argv, parser)
    multihost.initialize_distributed()
    checkpoint = _find_checkpoint(config, parser.parse_known_args(argv)[0].step)
    if not (eval_source := select_evaluation_source(config.data.train, config.data.eval)):
        raise UsageError("data.eval is not set, so there is nothing to evaluate on.")
    revision = history.find_model_revision(config, may_branch=False)
    task = multihost.run_on_all(
        lambda: Task(config, config.reward.fn, config.rollout.tools, None, eval_source, revision)
    )
    evaluation.validate_settings(config, task)
    if checkpoint:
        # The comparison uses the run's data settings, because this command may override them.
        data = history.load_run_config(checkpoint.run_dir).data
        pretrained = PretrainedModel.from_name(config.model.name, revision).apply_data_settings(
            data
        )
        resume.validate_model(checkpoint.run_dir, pretrained)
    multihost.initialize_backend()
    max_length = max(dataset.max_length for dataset in task.eval_sets.values())
    plan = plan_inference(config, task.model, max_length, checkpoint, bool(task.tool_loop))
    step = checkpoint.step if checkpoint else 0
    task.rewards.set_step(step, max(step, config.steps, 1))
    metrics = RolloutCollector(plan, plan.load_policy(checkpoint), task, step).run_evaluation()
    if multihost.is_primary():
        print(json.dumps({"step": step, **replace_non_finite(metrics)}))


def _find_checkpoint(config: Config, step: str | None) -> Checkpoint | None:
    run_dir, name = storage.resolve_path(config.run_dir), config.model.name
    is_same_model = get_latest_step(run_dir) and history.load_run_config(run_dir).model.name == name
    if step == "0" or (step is None and not is_same_model):
        return None
    checkpoint = history.find_checkpoint(run_dir, step or "last")
    if not is_same_model:
        raise UsageError(f"--step: {run_dir} did not train model.name={name}.")
    return checkpoint


if __name__ == "__main__":
    cli.run_command(main)
