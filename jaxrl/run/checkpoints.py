"""Orbax checkpoints of the master weights, Adam's state and the data offset.

A checkpoint has the items `weights`, `mu`, `nu`, `count` and `prompts_taken`. Under LoRA, `weights`
has only the adapters, and `base` is a checksum of the other weights. Since format 2, `checksums`
has an entry for each other item, which every read verifies.
"""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, CustomSteps, LatestN

from jaxrl.distributed import multihost
from jaxrl.errors import TrainingError, TransientError, UsageError
from jaxrl.layers.params import flatten_params, replace_params
from jaxrl.learner.learner import TrainState
from jaxrl.models.decoder import Decoder
from jaxrl.run import checksums, storage


class _CorruptionError(UsageError):
    """A checkpoint is unreadable, or does not match its checksums."""


class Checkpoint(NamedTuple):
    run_dir: storage.AnyPath
    step: int

    def load_data_offset(self) -> int:
        with self._report_corruption():
            return int(self._restore_items({"prompts_taken": 0})["prompts_taken"])

    def load_optimizer_state(self, abstract_state: Any) -> Any:
        """Restores Adam's state with the shardings of `abstract_state`, whatever mesh saved it."""
        with self._report_corruption():
            items = self._restore_items(_get_optimizer_items(abstract_state))
        return optax.tree.set(abstract_state, **items)

    def load_model(self, abstract_model: Decoder, load_base: Callable[[], Decoder]) -> Decoder:
        """Restores weights with the shardings of `abstract_model`. Only LoRA calls `load_base`."""
        with self._report_corruption():
            items = self._restore_items(_get_model_items(abstract_model, lambda _: 0))
        model = load_base() if "base" in items else abstract_model
        if "base" in items and int(items["base"]) != _compute_base_checksum(model):
            raise UsageError(
                f"model.name: its weights differ from those that the adapters in {self.run_dir} "
                "were trained on. Restore that model."
            )
        return replace_params(model, items["weights"])

    def verify_training_state(self) -> None:
        with self._report_corruption():
            self._verify_items(excluded_names=("weights", "base"))

    @property
    def _directory(self) -> storage.AnyPath:
        return self.run_dir / "checkpoints" / str(self.step)

    def _restore_items(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Restores the items in `targets` with its shardings, and verifies their checksums."""
        metadata = self._read_metadata()
        # With partial_restore, Orbax would return the target in place of a missing item.
        for name, target in targets.items():
            if name not in metadata or (
                isinstance(target, dict) and target.keys() - metadata[name]
            ):
                raise _CorruptionError(f"its item {name!r} is missing or incomplete")
        if "checksums" in metadata:
            targets = targets | {
                "checksums": jax.tree.map(_create_host_target, metadata["checksums"])
            }
        restore_args = ocp.checkpoint_utils.construct_restore_args(targets)
        args = ocp.args.PyTreeRestore(targets, restore_args=restore_args, partial_restore=True)
        items = self._call_handler(lambda handler, path: handler.restore(path, args=args))
        if expected := items.pop("checksums", None):
            corrupt_names = [
                name
                for name, item in items.items()
                if not np.array_equal(_compute_item_checksum(item), expected.get(name, ()))
            ]
            if names := max(multihost.all_gather_objects(lambda: corrupt_names)):  # On any host.
                raise _CorruptionError(f"its item {names[0]!r} does not match its checksum")
        return items

    def _verify_items(self, excluded_names: Collection[str] = ()) -> bool:
        """Reads one item at a time, to bound memory. Returns whether they have checksums."""
        metadata = self._read_metadata()
        for name in sorted(metadata.keys() - {"checksums", *excluded_names}):
            create_target = (
                _create_sharded_target if isinstance(metadata[name], dict) else _create_host_target
            )
            self._restore_items({name: jax.tree.map(create_target, metadata[name])})
        return "checksums" in metadata

    def _read_metadata(self) -> dict[str, Any]:
        return self._call_handler(lambda handler, path: handler.metadata(path).tree)

    def _call_handler(self, operation: Callable[[Any, epath.Path], Any]) -> Any:
        """Unlike a CheckpointManager, a handler has no barrier that a failed host would miss."""

        def run_operation() -> Any:
            try:
                with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
                    return operation(handler, epath.Path(self._directory) / "default")
            except jax.errors.JaxRuntimeError:  # A device failure, such as running out of memory.
                raise
            except Exception as error:  # TensorStore's errors have no common base class.
                if storage.is_transient(self.run_dir, error):
                    raise TransientError(
                        f"Cannot read {self._directory}: {error!s:.300}"
                    ) from error
                raise _CorruptionError(f"{error!s:.300}") from error

        return multihost.run_on_all(run_operation)

    @contextlib.contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
            return
        except _CorruptionError as error:
            reason = str(error).rstrip(".")
        # Outside the except block, whose traceback keeps the restored arrays in device memory.
        raise UsageError(
            f"The checkpoint {self._directory} is corrupt or unreadable: {reason}. "
            + self._suggest_other_step()
        )

    def _suggest_other_step(self) -> str:
        other_steps = set(list_checkpoint_steps(self.run_dir)) - {self.step}
        for step in sorted(other_steps, key=lambda step: (step > self.step, -step)):
            with contextlib.suppress(_CorruptionError):
                has_checksums = self._replace(step=step)._verify_items()
                status = "intact" if has_checksums else "readable, but has no checksums"
                return (
                    f"Step {step} is {status}. Select it with --step {step} or branch_from="
                    f"{self.run_dir}@{step}. To resume, move the corrupt step out of checkpoints/."
                )
        return "The run has no other intact checkpoint."


class CheckpointWriter:
    """Writes in the background, commits atomically, and only then prunes older checkpoints."""

    def __init__(self, run_dir: storage.AnyPath, keep: int) -> None:
        self._run_dir, self._keep, self._has_failed = run_dir, keep, False
        self._preservation_policy = AnyPreservationPolicy([])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._preservation_policy, cleanup_tmp_directories=True
        )
        with self._wrap_save_errors():
            self._manager = ocp.CheckpointManager(run_dir / "checkpoints", options=options)
        logging.getLogger("absl").addFilter(_is_not_orbax_error)

    def save(
        self, step: int, state: TrainState, data_offset: int, best_steps: Collection[int]
    ) -> None:
        """Starts a save, which prunes all steps but the latest `keep` and `best_steps`."""
        # Orbax counts a failed save among the latest steps, so nothing is pruned after one.
        self._preservation_policy.policies = [
            LatestN(None if self._has_failed else self._keep),
            CustomSteps(best_steps),
        ]
        with self._wrap_save_errors():
            if step > (self._manager.latest_step() or 0):
                items = _get_model_items(state.model, _compute_base_checksum)
                items |= _get_optimizer_items(state.optimizer) | {"prompts_taken": data_offset}
                items["checksums"] = {k: _compute_item_checksum(v) for k, v in items.items()}
                self._manager.save(step, args=ocp.args.PyTreeSave(items))

    def raise_if_failed(self) -> None:
        """Raises the error of a background save, without waiting for one that is in progress."""
        with self._wrap_save_errors():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._wrap_save_errors():
            self._manager.close()
        if not self._has_failed:  # The threads of a failed save can log until Python exits.
            logging.getLogger("absl").removeFilter(_is_not_orbax_error)

    @contextlib.contextmanager
    def _wrap_save_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            # A barrier or a collective fails with JaxRuntimeError when another host has died.
            is_device_error = isinstance(error, jax.errors.JaxRuntimeError)
            is_transient = is_device_error or storage.is_transient(self._run_dir, error)
            hint = (
                "" if is_transient or storage.is_in_bucket(self._run_dir) else " Is its disk full?"
            )
            raise (TransientError if is_transient else TrainingError)(
                f"Cannot write a checkpoint to {self._run_dir}.{hint} The earlier steps are "
                f"intact: {list_checkpoint_steps(self._run_dir)}. {error!s:.300}"
            ) from error


def list_checkpoint_steps(run_dir: storage.AnyPath) -> list[int]:
    """Returns the committed steps, in ascending order.

    Orbax commits a local checkpoint by renaming it, and one in a bucket by writing a marker file.
    """
    with storage.wrap_io_errors(run_dir, f"Cannot read {run_dir}"):
        return sorted(
            int(directory.name)
            for directory in storage.list_directory(run_dir / "checkpoints")
            if directory.name.isdigit()
            if not storage.is_in_bucket(run_dir) or (directory / "commit_success.txt").exists()
        )


def get_latest_step(run_dir: storage.AnyPath) -> int:
    return max(list_checkpoint_steps(run_dir), default=0)


def _is_not_orbax_error(record: logging.LogRecord) -> bool:
    """Each Orbax thread logs a traceback for a failed save, which the writer reports once."""
    return record.levelno < logging.ERROR or "orbax" not in record.pathname


def _compute_item_checksum(item: Any) -> Any:
    return checksums.compute_checksums(item) if isinstance(item, dict) else item  # Or a scalar.


def _create_host_target(metadata: Any) -> np.ndarray:
    return np.zeros(metadata.shape, metadata.dtype)


def _create_sharded_target(metadata: Any) -> jax.ShapeDtypeStruct:
    """Shards the last axis that the device count divides, if there is one."""
    mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
    axes = [axis for axis, size in enumerate(metadata.shape) if size % mesh.size == 0]
    sharding = jax.NamedSharding(mesh, jax.P(*[None] * axes[-1], "devices") if axes else jax.P())
    return jax.ShapeDtypeStruct(metadata.shape, metadata.dtype, sharding=sharding)


def _get_optimizer_items(state: Any) -> dict[str, Any]:
    return {name: optax.tree.get(state, name) for name in ("mu", "nu", "count")}


def _get_model_items(model: Decoder, get_base_checksum: Callable[[Decoder], int]) -> dict[str, Any]:
    if model.finetune.lora_rank:
        return {"weights": model.get_trainable_params(), "base": get_base_checksum(model)}
    return {"weights": flatten_params(model)}


def _compute_base_checksum(model: Decoder) -> int:
    adapters = model.get_trainable_params()
    base = {name: weight for name, weight in flatten_params(model).items() if name not in adapters}
    return int(checksums.compute_bit_sum(base))
