"""Qwen3-0.6B on GSM8K, with thinking disabled.

Sized for one 40 GB GPU or a TPU v5e-4, but not tested on that hardware. Tests run two steps on a
CPU with a narrowed random model, and one step at full size.
"""

from ml_collections import ConfigDict

INSTRUCTION = "Solve the problem step by step. End with #### and the final number."


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 3,
            "model": {"name": "Qwen/Qwen3-0.6B"},
            "data": {
                "train": "openai/gsm8k:main:train",
                "eval": "gsm8k=openai/gsm8k:main:test",
                "system_prompt": INSTRUCTION,
                "max_prompt_tokens": 512,
                "template_kwargs": {"enable_thinking": False},
            },
            "reward": {"fn": "gsm8k"},
            "rollout": {"prompts": 64, "group_size": 8, "max_new_tokens": 512},
            "eval": {"every": 25},
            "checkpoint": {"every": 25},
        }
    )
