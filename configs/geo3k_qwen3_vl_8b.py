"""Qwen3-VL-8B on Geometry3K, with the settings of slime's example.

Sized for eight 80 GB GPUs or a TPU v5p-8, but not tested on that hardware. Tests run two steps on a
CPU with a narrowed random model.
"""

from ml_collections import ConfigDict

INSTRUCTION = "Solve the problem step by step. Put the final answer in \\boxed{}."


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 10,
            "model": {"name": "Qwen/Qwen3-VL-8B-Instruct"},
            "data": {
                "train": "hiyouga/geometry3k::train",
                "eval": "geo3k=hiyouga/geometry3k::test",
                "system_prompt": INSTRUCTION,
                "max_prompt_tokens": 1536,
                "max_pixels": 1024 * 1024,
            },
            "reward": {"fn": "math"},
            "rollout": {"prompts": 64, "group_size": 8, "max_new_tokens": 4096, "temperature": 0.8},
            "algo": {"clip_low": 0.2, "clip_high": 0.28},
            "optim": {"b2": 0.98, "weight_decay": 0.1},
            "mesh": {"tensor": 2},
            "eval": {"every": 20},
            "checkpoint": {"every": 20},
        }
    )
