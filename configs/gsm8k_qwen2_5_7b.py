"""Qwen2.5-7B-Instruct on GSM8K, with the settings of verl's GRPO example.

Sized for eight 80 GB GPUs or a TPU v5p-8, but not tested on that hardware. Tests run two steps on
simulated CPU devices with a narrowed random model.
"""

from ml_collections import ConfigDict

INSTRUCTION = "Solve the problem step by step. End with #### and the final number."


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 15,
            "model": {"name": "Qwen/Qwen2.5-7B-Instruct"},
            "data": {
                "train": "openai/gsm8k:main:train",
                "eval": "gsm8k=openai/gsm8k:main:test",
                "system_prompt": INSTRUCTION,
                "max_prompt_tokens": 512,
            },
            "reward": {"fn": "gsm8k"},
            "rollout": {"prompts": 1024, "group_size": 5, "max_new_tokens": 1024},
            "algo": {"minibatches": 4, "kl_coef": 0.001, "kl_estimator": "low_var_kl"},
            "optim": {"learning_rate": 1e-6, "weight_decay": 0.01},
            "mesh": {"tensor": 2},
            "eval": {"every": 5},
            "checkpoint": {"every": 20},
        }
    )
