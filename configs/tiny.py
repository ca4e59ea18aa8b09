"""A small random model learns to write digits. It needs no network and runs in seconds."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "steps": 10,
            "model": {"name": "tiny"},
            "data": {"train": "counting", "eval": "counting_eval"},
            "reward": {"fn": "digit_share"},
            "rollout": {"prompts": 4, "group_size": 4, "max_new_tokens": 8},
            "optim": {"learning_rate": 3e-3},
        }
    )
