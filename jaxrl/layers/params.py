"""Abstract parameters with their metadata, and access to them by dotted name."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxrl.config.schema import PolicyConfig
from jaxrl.distributed.mesh import AnyMesh, create_abstract_param

type FlatParams = dict[str, Any]  # keyed by names such as `layers.mlp.up_proj.weight`


class Role(enum.Enum):
    MATRIX = enum.auto()  # a matmul operand of the base model
    LORA_A = enum.auto()
    LORA_B = enum.auto()
    SCALE = enum.auto()
    BIAS = enum.auto()
    POSITION_TABLE = enum.auto()


class Component(enum.Flag):
    EMBEDDING = enum.auto()
    LAYERS = enum.auto()
    EXPERTS = enum.auto()
    HEAD = enum.auto()  # the final norm and the LM head
    VISION_BLOCKS = enum.auto()  # applied to patches
    VISION_MERGERS = enum.auto()  # applied to image tokens
    STACKS = LAYERS | EXPERTS
    VISION = VISION_BLOCKS | VISION_MERGERS
    ALL = EMBEDDING | STACKS | HEAD | VISION


@dataclasses.dataclass(frozen=True)
class FinetuneConfig:
    """Which weights are trained."""

    lora_rank: int = 0
    lora_alpha: float = 0.0
    trains_vision: bool = True
    matrix_dtype: str = "float32"  # of the weights with `Role.MATRIX`

    @classmethod
    def from_config(cls, config: PolicyConfig, storage_dtype: str) -> FinetuneConfig:
        """Under LoRA, the frozen matrices are held as `storage_dtype`."""
        if config.lora_rank:
            return cls(config.lora_rank, config.lora_alpha, False, storage_dtype)
        return cls(trains_vision=config.train_tower)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank


@dataclasses.dataclass(frozen=True)
class Stack:
    """A module whose weights have one leading axis for each index in their checkpoint names."""

    path: str = ""  # of the module, such as `experts.`
    name_template: str = ""  # its name in a checkpoint, such as `layers.{}.mlp.experts.{}.`
    axes: tuple[tuple[str, range], ...] = ()  # each logical axis name and checkpoint indices


@dataclasses.dataclass(frozen=True)
class ParamInfo:
    role: Role
    component: Component
    stack: Stack
    is_trainable: bool
    # The matrices of a group share an input, and are concatenated in the order of this index.
    fusion_key: tuple[str, int] | None = None
    has_epilogue: bool = True  # If not, its layer only rounds the result of the matmul.
    active_fraction: float = 1.0  # of the weight that a token uses, which is below 1 for experts
    checkpoint_shape: tuple[int, ...] | None = None  # if it is not the shape without stacked axes

    @property
    def is_adapter(self) -> bool:
        return self.role in (Role.LORA_A, Role.LORA_B)

    @property
    def is_matmul_operand(self) -> bool:
        """Whether the weight is rounded to the compute dtype. Others are used as float32."""
        return self.role is Role.MATRIX or self.is_adapter


@dataclasses.dataclass(frozen=True)
class ParamFactory:
    """Creates abstract parameters: shapes with shardings, which a loader replaces by arrays."""

    mesh: AnyMesh
    finetune: FinetuneConfig
    component: Component
    stack: Stack = Stack()

    def with_stack(self, path: str, name_template: str, **axes: range) -> ParamFactory:
        return dataclasses.replace(self, stack=Stack(path, name_template, tuple(axes.items())))

    def with_component(self, component: Component) -> ParamFactory:
        return dataclasses.replace(self, component=component)

    def create_param(self, role: Role, axis_sizes: Mapping[str, int], **metadata: Any) -> Any:
        """The logical axis names in `axis_sizes` determine the sharding."""
        if self.finetune.lora_rank:
            is_trainable = role in (Role.LORA_A, Role.LORA_B)
        else:
            is_trainable = self.finetune.trains_vision or self.component not in Component.VISION
        dtype = self.finetune.matrix_dtype if role is Role.MATRIX else "float32"
        stacked_sizes = {name: len(indices) for name, indices in self.stack.axes}
        return nnx.Param(
            create_abstract_param(self.mesh, dtype, **stacked_sizes, **axis_sizes),
            info=ParamInfo(role, self.component, self.stack, is_trainable, **metadata),
        )


def flatten_params(module: Any) -> FlatParams:
    return {_format_path(path[:-1]): leaf for path, leaf in jax.tree.leaves_with_path(module)}


def replace_params[Module](module: Module, params: Mapping[str, Any]) -> Module:
    """Returns `module` with the values in `params`. Unknown names are ignored."""
    return jax.tree.map_with_path(lambda p, leaf: params.get(_format_path(p[:-1]), leaf), module)


def get_param_infos(module: Any) -> dict[str, ParamInfo]:
    params = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, nnx.Param))
    return {_format_path(path): param.info for path, param in params}


def filter_params(module: Any, predicate: Callable[[ParamInfo], bool]) -> FlatParams:
    infos = get_param_infos(module)
    return {name: value for name, value in flatten_params(module).items() if predicate(infos[name])}


def list_fusion_groups(module: Any) -> list[list[str]]:
    """Returns the names of the matrices in each fusion group, in concatenation order."""
    groups: dict[tuple[str, str], dict[int, str]] = {}
    for name, info in get_param_infos(module).items():
        if info.fusion_key:
            groups.setdefault((info.stack.path, info.fusion_key[0]), {})[info.fusion_key[1]] = name
    return [[group[index] for index in sorted(group)] for group in groups.values()]


def fuse_matrices(params: FlatParams, groups: Iterable[list[str]]) -> FlatParams:
    """Returns each group's matrices concatenated under its first name, and None for the others."""
    fused: FlatParams = {}
    for first, *others in groups:
        fused[first] = jnp.concatenate([params[name] for name in (first, *others)], axis=-2)
        fused |= dict.fromkeys(others)
    return fused


def _format_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
