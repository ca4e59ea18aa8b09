"""Writes a run's weights to a directory that transformers can load."""

import argparse
from collections.abc import Sequence

import jax

from jaxrl import cli
from jaxrl.backends.registry import list_backends
from jaxrl.config.schema import MeshConfig
from jaxrl.distributed import multihost
from jaxrl.distributed.mesh import create_mesh
from jaxrl.errors import UsageError
from jaxrl.models.export import EXPORT_DTYPES, export_model, validate_output_directory
from jaxrl.models.loading import load_initial_weights
from jaxrl.models.spec import ModelSpec
from jaxrl.planning.compilation import enable_compilation_cache
from jaxrl.run import history


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m jaxrl.export", description=__doc__)
    parser.add_argument("run_dir", help="a run directory, local or in gs://")
    parser.add_argument("out", help="a new or empty local directory")
    parser.add_argument(
        "--step", default="last", help="a checkpointed step, best or last (default)"
    )
    parser.add_argument(
        "--dtype", choices=EXPORT_DTYPES, default="float32", help="only float32 is lossless"
    )
    parser.add_argument("--adapter", action="store_true", help="only the LoRA adapters, for PEFT")
    parser.add_argument("--base", help="the base model of a LoRA run, if it has moved")
    parser.add_argument(
        "--weights-only", action="store_true", help="do not verify the optimizer state"
    )
    arguments = parser.parse_args(argv)
    enable_compilation_cache()
    directory = validate_output_directory(arguments.out)

    checkpoint = history.find_checkpoint(arguments.run_dir, arguments.step)
    pretrained = history.load_run_model(checkpoint.run_dir, moved_to=arguments.base)
    settings = history.load_run_config(checkpoint.run_dir).model
    multihost.initialize_backend()
    if not arguments.weights_only:
        try:
            checkpoint.verify_training_state()
        except UsageError as error:
            raise UsageError(f"{error} To export only its weights, pass --weights-only.") from error
    mesh, backend = (
        create_mesh(MeshConfig()),
        list_backends(jax.default_backend(), settings.dtype)[0],
    )
    abstract = ModelSpec.from_config(
        pretrained.model_config, settings, mesh, backend
    ).abstract_model
    model = checkpoint.load_model(
        abstract,
        lambda: load_initial_weights(abstract, pretrained, settings.random_weights, seed=0),
    )
    adapter_base = pretrained.name if arguments.adapter else None
    export_model(pretrained, model, directory, arguments.dtype, adapter_base)
    print(f"Step {checkpoint.step} is in {directory}")


if __name__ == "__main__":
    cli.run_command(main)
