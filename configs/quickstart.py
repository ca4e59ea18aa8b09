"""SmolLM2-135M-Instruct learns to answer two-digit sums concisely. Sized for two CPU cores."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "steps": 20,
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "data": {"train": "addition", "eval": "addition_eval"},
            "reward": {"fn": "last_number"},
            "rollout": {"prompts": 6, "group_size": 8, "max_new_tokens": 20},
            "optim": {"learning_rate": 1e-5},
        }
    )
