"""A small random vision model learns to name a color. It needs no network and runs on a CPU."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "steps": 60,
            "model": {"name": "tiny-vl"},
            "data": {"train": "colours", "eval": "colours_eval", "max_prompt_tokens": 128},
            "reward": {"fn": "exact"},
            # The initial policy is nearly uniform over bytes, so a reward needs a large group.
            "rollout": {"prompts": 8, "group_size": 64, "max_new_tokens": 1},
            "algo": {"entropy_coef": 0.1},
            "optim": {"learning_rate": 1e-3},
            "eval": {"every": 20},
        }
    )
