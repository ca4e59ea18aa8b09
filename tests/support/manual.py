"""Code blocks from the docs, and a scripted model for running their tool examples."""

import json
import re
from pathlib import Path

import numpy as np

from jaxrl import Stop
from jaxrl.config.loader import read_config
from jaxrl.task import Task

DOCS = Path(__file__).parents[2] / "docs"


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def format_tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def run_scripted_episodes(turns, tools, rows=({"prompt": "Hi"},), reward="", settings=None):
    """Returns one rewarded episode per row, in which the assistant's turns are `turns`."""
    defaults = {"reward.workers": 0, "tools.workers": 0, "data.max_prompt_tokens": 2000}
    task = Task(read_config("tiny", defaults | (settings or {})), reward, tools, rows, "")
    episodes = [prompt.create_episodes(prompt.row, 1)[0] for prompt in task.train]
    with task.tool_loop.open_session(10_000) as respond:
        for tokens in task.chat.encode([f"{turn}<|im_end|>" for turn in turns]):
            for episode in (episode for episode in episodes if not episode.stop):
                episode.extend(tokens, np.zeros(len(tokens), np.float32))
                episode.stop = Stop.EOS
                respond(episode).result()
    scores = task.rewards.compute_scores(episodes, episodes, task.chat)
    task.rewards.assign_rewards(episodes, scores)
    return episodes


def get_tool_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]
