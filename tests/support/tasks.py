"""Tasks whose episodes come from scripted turns instead of a model.

A function that a test runs in a worker should be nested or in a file of its own. Otherwise the
worker imports the test module, and with it JAX.
"""

import json

import numpy as np

from jaxrl import Stop
from jaxrl.config.loader import read_config
from jaxrl.task import Task
from jaxrl.tools.loop import record_turn

REWARD_ROWS = [
    {"question": "a", "label": "0", "Level": 10},
    {"question": "b", "label": "1", "Level": 20},
]
TOOL_ROWS = [{"prompt": "hi", "answer": "3"}]
VERL_YAML = """
tools:
  - class_name: "{}"
    config: {{type: native, bonus: 10}}
    tool_schema:
      type: "function"
      function:
        name: "{}"
        description: "A tool."
        parameters: {{type: object, properties: {{x: {{type: string}}}}, required: [x]}}
"""


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def make_tool_task(tools, settings=None, rows=TOOL_ROWS, reward="exact"):
    defaults = {"reward.workers": 0, "tools.workers": 0, "data.max_prompt_tokens": 2000}
    return Task(read_config("tiny", defaults | (settings or {})), reward, tools, rows, "")


def make_reward_task(reward, rows=REWARD_ROWS, **reward_settings):
    settings = {f"reward.{key}": value for key, value in reward_settings.items()}
    return make_tool_task("", settings, rows, reward)


def create_episodes(task, group_size=1):
    return [e for prompt in task.train for e in prompt.create_episodes(prompt.row, group_size)]


def append_turn(task, episode, turn):
    """Appends `turn`, which is text or token ids, and EOS as sampled tokens."""
    tokens = task.chat.encode([turn])[0] if isinstance(turn, str) else turn
    tokens = np.array([*tokens, task.model.tokenizer.eos_token_id], np.int32)
    episode.extend(tokens, np.zeros(len(tokens), np.float32))
    episode.stop = Stop.EOS


def create_finished_episodes(task, completions=("0", "1")):
    """One group for each row, with one episode for each of `completions`."""
    episodes = create_episodes(task, len(completions))
    for episode in episodes:
        append_turn(task, episode, completions[episode.sample])
        record_turn(episode, task.chat)
    return episodes


def score_episodes(task, episodes):
    """Sets the rewards of `episodes`, which finish in reverse order. Returns the metrics."""
    results = task.rewards.compute_scores(episodes, reversed(episodes), task.chat)
    return task.rewards.assign_rewards(episodes, results)


def score_completions(task, completions=("0", "1")):
    """The rewards of `create_finished_episodes`, and the metrics."""
    episodes = create_finished_episodes(task, completions)
    metrics = score_episodes(task, episodes)
    return [episode.reward for episode in episodes], metrics


def compute_rewards(reward, rows=REWARD_ROWS, **reward_settings):
    """The rewards of the completions "0" and "1" for each row."""
    return score_completions(make_reward_task(reward, rows, **reward_settings))[0]


def format_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def run_scripts(task, episodes, scripts, max_new_tokens=10_000, is_concurrent=True):
    """Gives `episodes[i]` the turns of `scripts[i]` until it ends, one round of turns at a time."""
    with task.tool_loop.open_session(max_new_tokens) as submit_turn:
        for turns in zip(*scripts, strict=True):
            active = [(e, turn) for e, turn in zip(episodes, turns, strict=True) if not e.stop]
            for episode, turn in active:
                append_turn(task, episode, turn)
            futures = (submit_turn(episode) for episode, _ in active)
            for future in list(futures) if is_concurrent else futures:
                future.result()
    return episodes


def run_turns(task, *turns, max_new_tokens=10_000, group_size=1):
    """Runs and scores `group_size` episodes for each row, all with the same `turns`."""
    episodes = create_episodes(task, group_size)
    run_scripts(task, episodes, [turns] * len(episodes), max_new_tokens)
    score_episodes(task, episodes)
    return episodes


def get_tool_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]
