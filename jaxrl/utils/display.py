"""HTML for episodes and plots of metrics, for notebooks."""

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.errors import escape_control_characters

_PANELS = {
    "Reward": {"reward/mean": "training", "eval/reward": "evaluation"},
    "Mismatched log-probs": {"mismatch/tokens_differing": ""},
    "Sampled tokens per episode": {"rollout/length": ""},
    "Sampled tokens per second": {"time/tokens_per_second": ""},
}


def render_conversation(
    heading: str, messages: Sequence[Mapping[str, Any]], sampled_turn_count: int
) -> str:
    """HTML in which the last `sampled_turn_count` assistant messages are highlighted."""
    assistant_indices = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    sampled_indices = assistant_indices[::-1][:sampled_turn_count]
    body = "".join(_render_message(m, index in sampled_indices) for index, m in enumerate(messages))
    # These classes stop MathJax from interpreting dollar signs in model output.
    return f'<div class="tex2jax_ignore mathjax_ignore"><i>{_escape_text(heading)}</i>{body}</div>'


def plot_metrics(metrics: Mapping[int, Mapping[str, Any]]) -> Any:
    from matplotlib import pyplot, ticker  # Deferred, because the import is slow.

    figure, axes = pyplot.subplots(2, 2, figsize=(9, 5.5), sharex=True, layout="constrained")
    for axis, (title, series) in zip(axes.flat, _PANELS.items(), strict=True):
        for name, label in series.items():
            steps = [step for step in sorted(metrics) if metrics[step].get(name) is not None]
            axis.plot(steps, [metrics[step][name] for step in steps], marker=".", label=label)
        axis.set_title(title)
        axis.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes[0, 0].legend()
    figure.supxlabel("Step")
    pyplot.close(figure)  # Otherwise a notebook displays it twice.
    return figure


def _render_message(message: Mapping[str, Any], is_sampled: bool) -> str:
    calls = (json.dumps(call, default=str) for call in message.get("tool_calls", ()))
    text = _escape_text("\n".join(filter(None, [message["content"], *calls])))
    if is_sampled:
        text = f'<mark style="background: #ffd54f55; color: inherit">{text}</mark>'
    role = _escape_text(message["role"])
    return f'<div style="white-space: pre-wrap; margin: 0.3em 0"><b>{role}</b> {text}</div>'


def _escape_text(text: str) -> str:
    return html.escape(escape_control_characters(text))
