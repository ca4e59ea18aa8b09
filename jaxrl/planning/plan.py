"""Plans a run before any weights load, and then builds its policy, sampler and learner."""

import dataclasses
import functools
import gc
import logging
import weakref
from collections.abc import Iterator, Mapping

from jax.stages import Traced
from tqdm import tqdm

from jaxrl.backends.base import Backend, CheckCase
from jaxrl.backends.devices import detect_device
from jaxrl.config.loader import build_config
from jaxrl.config.schema import Config
from jaxrl.distributed import multihost
from jaxrl.distributed.mesh import count_replicas, create_mesh, get_programs
from jaxrl.layers.params import flatten_params
from jaxrl.learner.learner import Learner
from jaxrl.learner.train_step import TrainStep
from jaxrl.models.decoder import Decoder
from jaxrl.models.loading import load_initial_weights
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.models.spec import ModelSpec
from jaxrl.models.vision_runner import VisionRunner
from jaxrl.objectives.base import Objective
from jaxrl.objectives.policy_gradient import PolicyGradientObjective
from jaxrl.ops.logits import SamplingParams
from jaxrl.planning import backend_selection
from jaxrl.planning.check_cache import CachedCase
from jaxrl.planning.compilation import enable_compilation_cache
from jaxrl.planning.memory import MemoryEstimator
from jaxrl.planning.shapes import CompiledShapes, ShapePlanner
from jaxrl.policy import Policy
from jaxrl.run import history
from jaxrl.run.checkpoints import Checkpoint
from jaxrl.run.history import read_manifest
from jaxrl.sampler.model_runner import ModelRunner
from jaxrl.sampler.sampler import GenerationOptions, Sampler

log = logging.getLogger(__name__)
_STATE_BYTES_BY_POLICY = weakref.WeakKeyDictionary[Policy, float]()  # those loaded in this process


@dataclasses.dataclass(frozen=True)
class RunPlan:
    config: Config
    pretrained: PretrainedModel
    spec: ModelSpec
    memory: MemoryEstimator
    shapes: CompiledShapes

    @functools.cached_property
    def sampling(self) -> SamplingParams:
        names = ("repetition_penalty", "temperature", "top_k", "top_p")
        options = {name: getattr(self.config.rollout, name) for name in names}
        return SamplingParams(self.pretrained.tokenizer_vocab_size, **options)

    @functools.cached_property
    def model_runner(self) -> ModelRunner:
        stop_ids = self.pretrained.stop_ids
        return get_programs(ModelRunner, self.spec, self.sampling, stop_ids, self.shapes.sampler)

    @property
    def hardware(self) -> dict[str, str]:
        """The entries of run.json that let a resume select the same backend."""
        return {"device": self.memory.device.device_kinds[0], "kernels": self.spec.backend.name}

    @property
    def host_invariants(self) -> dict[str, object]:
        """What must be equal on all hosts for them to run the same programs."""
        return self.hardware | {"kernels": self.spec.backend, "shapes": self.shapes}

    @property
    def max_concurrent_sequences(self) -> int:
        return self.shapes.sampler.max_slots * count_replicas(self.spec.mesh)

    @property
    def peak_bytes(self) -> float:
        memory = self.memory
        update_bytes = memory.estimate_update(self.shapes.learner) if memory.is_training else 0
        return max(memory.estimate_rollout(self.shapes.sampler), update_bytes)

    def build_policy(self, model: Decoder | None = None) -> Policy:
        """Without `model`, the policy is abstract, and can only trace programs."""
        vision_runner = get_programs(VisionRunner, self.spec, self.shapes.vision)
        preprocessor = self.pretrained.build_image_preprocessor(self.config.data.max_pixels)
        return Policy(self.spec, model or self.spec.abstract_model, vision_runner, preprocessor)

    def build_sampler(self, policy: Policy, options: GenerationOptions) -> Sampler:
        return Sampler(policy, self.model_runner, options)

    def build_learner(self, policy: Policy, objective: Objective | None = None) -> Learner:
        """The default `objective` is the policy gradient that `config.algo` describes."""
        config = self.config
        objective = objective or PolicyGradientObjective.from_config(
            config.algo, config.mismatch.max_weight
        )
        step = TrainStep(self.spec.backend, self.sampling, objective, self.shapes.learner)
        return Learner(policy, step, config)

    def load_policy(self, checkpoint: Checkpoint | None) -> Policy:
        """Loads the weights of `checkpoint`, or else those of `model.name`."""
        _collect_dropped_policies()
        if checkpoint:
            log.info("Loading step %d of %s", checkpoint.step, checkpoint.run_dir)
            model = checkpoint.load_model(self.spec.abstract_model, self._load_initial_model)
        else:
            log.info("Loading %s", self.config.model.name)
            model = self._load_initial_model()
        policy = self.build_policy(model)
        _STATE_BYTES_BY_POLICY[policy] = self.memory.state_bytes
        return policy

    def load_learner(
        self, checkpoint: Checkpoint | None, objective: Objective | None = None
    ) -> Learner:
        """Loads a policy, its reference model and its optimizer state."""
        learner = self.build_learner(policy := self.load_policy(checkpoint), objective)
        if checkpoint:
            learner.initialize_state(self._load_initial_model, checkpoint.load_optimizer_state)
        else:
            learner.initialize_state(lambda: policy.model, None)
        return learner

    def fits_beside_loaded_policies(self) -> bool:
        _collect_dropped_policies()
        used_bytes = sum(_STATE_BYTES_BY_POLICY.values())
        return not used_bytes or used_bytes + self.memory.state_bytes <= self.memory.budget_bytes

    def trace_programs(self) -> Iterator[Traced]:
        """Yields every program that the run can call, at every shape, the slowest first."""
        policy = self.build_policy()
        if self.memory.is_training:
            yield from self.build_learner(policy).trace_programs()
        yield from self.build_sampler(policy, GenerationOptions(0, 1.0, (0, 0, 0))).trace_programs()

    def describe_run(self) -> dict[str, str]:
        settings, model, mesh = self.config.model, self.spec.abstract_model, self.spec.mesh
        total, trainable = (
            sum(param.size for param in params.values())
            for params in (flatten_params(model), model.get_trainable_params())
        )
        host_count = multihost.get_host_count()
        return {
            "Model": f"{settings.name}, {total:,} weights, {trainable:,} trained, {settings.dtype}",
            "Devices": f"{mesh.size} x {self.hardware['device']} on {host_count} host(s)",
            "Mesh": " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items()),
            "Kernels": self.spec.backend.name,
            "Memory": f"{self._describe_memory()}, with {self.max_concurrent_sequences} slots and "
            f"micro-batches of {self.shapes.learner.max_tokens} tokens",
        }

    def warn_about_limits(self, max_prompt_length: int) -> None:
        if self.peak_bytes > self.memory.budget_bytes:
            log.warning(
                "This run needs %s, so it may be slow or run out of memory. "
                "python -m jaxrl.check suggests a mesh.",
                self._describe_memory(),
            )
        max_new_tokens = self.config.rollout.max_new_tokens
        max_length = self.pretrained.hf_config.get_text_config().max_position_embeddings
        if max_prompt_length + max_new_tokens > max_length:
            log.warning(
                "With rollout.max_new_tokens=%d, episodes can exceed the model's %d positions.",
                *(max_new_tokens, max_length),
            )

    def _describe_memory(self) -> str:
        sizes = (self.peak_bytes, self.memory.device.memory_bytes)
        return "about {} of a device's {}".format(
            *(tqdm.format_sizeof(n, "iB", 1024) for n in sizes)
        )

    def _load_initial_model(self) -> Decoder:
        is_random, seed = self.config.model.random_weights, self.config.seed
        return load_initial_weights(self.spec.abstract_model, self.pretrained, is_random, seed)


def plan_run(
    config: Config,
    pretrained: PretrainedModel,
    max_prompt_length: int,
    is_multi_turn: bool = False,
    manifest: Mapping[str, str] | None = None,
    is_training: bool = True,
) -> RunPlan:
    """Plans for this process's devices. `manifest` is the run.json of a run that is resumed."""
    enable_compilation_cache()
    mesh, settings = create_mesh(config.mesh), config.model
    device = detect_device(mesh)
    is_same_device = manifest and manifest.get("device") in device.device_kinds
    previous = manifest["kernels"] if manifest and is_same_device else None
    candidates = backend_selection.list_candidates(settings.dtype, settings.kernels, previous)
    # The candidates share a page size and a storage dtype, so they have the same shapes.
    spec = ModelSpec.from_config(pretrained.model_config, settings, mesh, candidates[0])
    memory = MemoryEstimator(config, spec, device, is_training)
    shapes = ShapePlanner(memory, max_prompt_length, is_multi_turn).plan_shapes()
    unused_learner = dataclasses.replace(shapes.learner, token_buckets=())
    checked_shapes = shapes if is_training else shapes._replace(learner=unused_learner)

    def list_cases(backend: Backend) -> list[CheckCase]:
        cases = backend_selection.list_backend_cases(spec, checked_shapes, backend)
        return [CachedCase(case) for case in cases]

    spec = dataclasses.replace(
        spec, backend=backend_selection.select_backend(candidates, list_cases)
    )
    plan = RunPlan(config, pretrained, spec, memory, shapes)
    plan.warn_about_limits(max_prompt_length)
    return plan


def plan_inference(
    config: Config,
    pretrained: PretrainedModel,
    max_prompt_length: int,
    checkpoint: Checkpoint | None,
    is_multi_turn: bool = False,
) -> RunPlan:
    """Plans for sampling from `checkpoint`, with no memory reserved for training."""
    manifest = None
    if checkpoint:
        saved = history.load_run_config(checkpoint.run_dir).model.checkpoint_settings
        config, manifest = build_config(config, {"model": saved}), read_manifest(checkpoint.run_dir)
    return plan_run(
        config, pretrained, max_prompt_length, is_multi_turn, manifest, is_training=False
    )


def _collect_dropped_policies() -> None:
    if _STATE_BYTES_BY_POLICY:  # A dropped policy may be kept alive by a reference cycle.
        gc.collect()
