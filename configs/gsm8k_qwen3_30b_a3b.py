"""Qwen3-30B-A3B, a mixture of experts, on GSM8K, with thinking disabled.

Sized for sixteen 80 GB GPUs or a TPU v5p-32, but not tested on that hardware. Tests run two steps
on a CPU with a narrowed random model.
"""

from ml_collections import ConfigDict

INSTRUCTION = "Solve the problem step by step. End with #### and the final number."


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 3,
            "model": {"name": "Qwen/Qwen3-30B-A3B"},
            "data": {
                "train": "openai/gsm8k:main:train",
                "eval": "gsm8k=openai/gsm8k:main:test",
                "system_prompt": INSTRUCTION,
                "max_prompt_tokens": 512,
                "template_kwargs": {"enable_thinking": False},
            },
            "reward": {"fn": "gsm8k"},
            "rollout": {"prompts": 128, "group_size": 8, "max_new_tokens": 512},
            "eval": {"every": 25},
            "checkpoint": {"every": 25},
        }
    )
