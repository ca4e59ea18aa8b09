"""SmolLM2-135M-Instruct learns to call a calculator and report its result. For two CPU cores."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "steps": 20,
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "data": {"train": "arithmetic", "eval": "arithmetic_eval"},
            "reward": {"fn": "last_number"},
            "rollout": {
                "prompts": 6,
                "group_size": 8,
                "max_new_tokens": 80,
                "tools": "calculator",
                "max_turns": 2,
            },
            "optim": {"learning_rate": 1e-5},
        }
    )
