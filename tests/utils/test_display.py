import numpy as np

from jaxrl import Episode
from jaxrl.utils.display import plot_metrics


def test_episode_html_highlights_sampled_turn_and_escapes_text():
    episode = Episode.from_prompt(np.zeros(1, int), row=0, sample=0)
    episode.extend([1], [0.0])
    turns = [("assistant", "an example"), ("<i>", "Hi"), ("assistant", "<script>\x1b[2J")]
    episode.messages = [{"role": role, "content": text} for role, text in turns]
    html = episode._repr_html_()
    assert html.count("<mark") == 1
    assert html.partition("<mark")[2].partition(">")[2].startswith(r"&lt;script&gt;\x1b[2J</mark>")
    assert "&lt;i&gt;" in html


def test_plot_metrics_sorts_steps_and_skips_missing_values():
    metrics = {2: {"reward/mean": 0.5}, 0: {"eval/reward": 0.1}, 1: {"reward/mean": 0.25}}
    training, evaluation = plot_metrics(metrics).axes[0].lines
    assert training.get_xydata().tolist() == [[1, 0.25], [2, 0.5]]
    assert evaluation.get_xydata().tolist() == [[0, 0.1]]
