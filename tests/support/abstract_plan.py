"""Run plans for any hardware, built without weights or a batch-invariance check."""

from jax.sharding import AbstractMesh

from jaxrl.backends.devices import ACCELERATORS
from jaxrl.backends.registry import list_backends
from jaxrl.distributed.mesh import AXES
from jaxrl.models.spec import ModelSpec
from jaxrl.planning.memory import MemoryEstimator
from jaxrl.planning.plan import RunPlan
from jaxrl.planning.shapes import ShapePlanner


def build_plan(config, pretrained, max_prompt_length, device=ACCELERATORS["h100"], mesh=None):
    """Uses the first backend of `device`. Only a concrete `mesh` can trace programs."""
    backend = list_backends(device.platform, config.model.dtype)[0]
    mesh = mesh or AbstractMesh((1, 1, 1), AXES)
    spec = ModelSpec.from_config(pretrained.model_config, config.model, mesh, backend)
    memory = MemoryEstimator(config, spec, device)
    shapes = ShapePlanner(memory, max_prompt_length, is_multi_turn=False).plan_shapes()
    return RunPlan(config, pretrained, spec, memory, shapes)
