"""Qwen2.5-3B-Instruct on GSM8K with an answer checker, as in verl's multi-turn example.

The checker reads the answer during evaluation too, so `eval/reward` is not a GSM8K score.

Sized for eight 80 GB GPUs or a TPU v5p-8, but not tested on that hardware. Tests run two steps on a
CPU with a narrowed random model.
"""

from ml_collections import ConfigDict

INSTRUCTION = (
    "Solve the problem step by step. Check your answer with calc_gsm8k_reward, and think again "
    "if it is wrong. End with #### and the final number."
)


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "epochs": 15,
            "model": {"name": "Qwen/Qwen2.5-3B-Instruct"},
            "data": {
                "train": "openai/gsm8k:main:train",
                "eval": "gsm8k=openai/gsm8k:main:test",
                "system_prompt": INSTRUCTION,
                "max_prompt_tokens": 1024,
            },
            "reward": {"fn": "gsm8k"},
            "rollout": {
                "prompts": 256,
                "group_size": 16,
                "max_new_tokens": 1024,
                "tools": "gsm8k",
                "max_turns": 5,
            },
            "algo": {"kl_coef": 0.001, "kl_estimator": "low_var_kl"},
            "optim": {"learning_rate": 1e-6, "weight_decay": 0.01},
            "eval": {"every": 20},
            "checkpoint": {"every": 20},
        }
    )
