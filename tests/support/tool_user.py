"""A tiny model that calls a tool. `python -m tests.support.tool_user` trains it again."""

import asyncio
import random
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import jaxrl
from tests.support.helpers import BF16, make_trainer, save_tensors

MODEL_DIRECTORY = Path(__file__).parents[1] / "fixtures/tool_user"
TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
CALL = '<tool_call>{"name":"roll"}</tool_call>'
ROWS = [{"prompt": "x" * length} for length in (1, 14, 15, 40)]
SETTINGS = {
    "data.template_kwargs.chat_template": TEMPLATE,
    "data.max_prompt_tokens": 64,
    "rollout.prompts": len(ROWS),
    "rollout.group_size": 6,
    # With fewer than 512 tokens, the gradient pass has one size to compile.
    "rollout.max_new_tokens": 430,
    "optim.micro_batch_tokens": 480,
    "optim.learning_rate": 1e-5,
}
# An importance weight at its cap is a constant, so the loss is the negative log-likelihood.
_TRAINING_SETTINGS = {
    "mismatch.tolerance": 1e9,
    "steps": 120,
    "optim.schedule": "cosine",
    "optim.learning_rate": 1e-2,
    "optim.b2": 0.95,
}


async def roll() -> str:
    """Returns a constant after a random delay."""
    await asyncio.sleep(random.random() * 0.05)
    return "six"


def train_model(run_directory):
    """Each turn is one call, two calls, or a final answer: `yes` or `no`."""
    settings = SETTINGS | _TRAINING_SETTINGS | {"run_dir": run_directory}
    trainer = make_trainer(settings, train_data=ROWS, tools=[roll])
    chat, rng = trainer.task.chat, np.random.default_rng(0)
    max_length = trainer.config.rollout.max_new_tokens - 20  # Tool results may follow a turn.
    while trainer.step < trainer.steps:
        episodes = [prompt.create_episodes(prompt.row, 1)[0] for prompt in trainer.task.train]
        for episode in episodes:
            episode.reward, episode.advantage, episode.stop = 1.0, 1.0, jaxrl.Stop.EOS
            for _ in range(8):
                call_count = rng.choice(3, p=[0.25, 0.55, 0.2])
                text = CALL * call_count or rng.choice(["yes", "no"])
                [turn] = chat.encode([text + "<|im_end|>"])
                if len(episode.new_tokens) + len(turn) > max_length:
                    break
                episode.extend(turn, np.full(len(turn), -100, np.float32))
                if not call_count:
                    break
                results = [{"role": "tool", "content": "six"}] * call_count
                episode.extend(chat.render_turn_suffix(results))
        trainer.update(episodes)
    trainer.export(MODEL_DIRECTORY)
    tensors = safetensors.numpy.load_file(MODEL_DIRECTORY / "model.safetensors")
    save_tensors(MODEL_DIRECTORY, {name: tensor.astype(BF16) for name, tensor in tensors.items()})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        train_model(directory)
