"""LoRA on Qwen2.5-3B-Instruct and GSM8K.

Sized for one 40 GB GPU or one TPU v6e chip, but not tested on that hardware. Tests run two steps on
a CPU with a narrowed random model.
"""

from ml_collections import ConfigDict

INSTRUCTION = "Solve the problem step by step. End with #### and the final number."


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 3,
            "model": {"name": "Qwen/Qwen2.5-3B-Instruct", "lora_rank": 32},
            "data": {
                "train": "openai/gsm8k:main:train",
                "eval": "gsm8k=openai/gsm8k:main:test",
                "system_prompt": INSTRUCTION,
                "max_prompt_tokens": 512,
            },
            "reward": {"fn": "gsm8k"},
            "rollout": {"prompts": 64, "group_size": 8, "max_new_tokens": 512},
            "optim": {"learning_rate": 1e-5},  # About 10 times that of full fine-tuning.
            "eval": {"every": 25},
            "checkpoint": {"every": 25},
        }
    )
