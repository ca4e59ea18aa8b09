"""Rotary position embeddings: default, linear, Llama 3 and interleaved M-RoPE."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

ROPE_TYPES = ("default", "linear", "llama3")


@dataclasses.dataclass(frozen=True)
class RopeSpec:
    inverse_frequencies: tuple[float, ...] = dataclasses.field(repr=False)  # radians per position
    # M-RoPE: the position axis (time, height or width) of each frequency.
    position_axes: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def from_parameters(
        cls, parameters: Mapping[str, Any], head_dim: int, is_multimodal: bool = False
    ) -> RopeSpec:
        """Reads the `rope_parameters` of a transformers config."""
        frequencies = float(parameters["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
        if parameters["rope_type"] == "linear":
            frequencies /= parameters["factor"]
        elif parameters["rope_type"] == "llama3":
            # Low frequencies are divided by `factor` and high ones are kept, with a linear ramp.
            cycles = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            ramp = [parameters["low_freq_factor"], parameters["high_freq_factor"]]
            frequencies *= np.interp(cycles, ramp, [1 / parameters["factor"], 1])
        # Frequencies cycle through the three axes, and use time once a section is exhausted.
        sections = parameters.get("mrope_section", [24, 20, 20])
        indices = range(len(frequencies) if is_multimodal else 0)
        axes = tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in indices)
        return cls(tuple(frequencies.tolist()), axes)

    def compute_cos_sin(self, positions: Array, max_position: int) -> tuple[Array, Array]:
        """Returns cos and sin [tokens, 1, head_dim / 2] for `positions` [tokens, 3]."""
        # The tables are computed on the host, because a device's sine can differ between programs.
        frequencies = np.asarray(self.inverse_frequencies, np.float32)
        angles = np.outer(np.arange(max_position, dtype=np.float32), frequencies).astype(float)
        cos, sin = (jnp.asarray(function(angles), jnp.float32) for function in (np.cos, np.sin))
        index: Any = positions[:, 0]
        if self.position_axes:
            index = positions[:, np.array(self.position_axes)], np.arange(len(frequencies))
        return cos[index][:, None], sin[index][:, None]
