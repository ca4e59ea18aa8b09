"""Runs the code blocks in the docs, and checks their links and setting names."""

import asyncio
import functools
import importlib
import re
import shlex
from pathlib import Path

import httpx
import pytest

import jaxrl
from jaxrl.config.schema import PRESET, SETTINGS
from tests.support.manual import (
    DOCS,
    format_tool_call,
    get_code_blocks,
    get_tool_results,
    run_scripted_episodes,
)

pytestmark = pytest.mark.usefixtures("single_bucket")

# Every command uses these shapes, so that they can share compiled programs.
SMALL_SETTINGS = {
    "data.train": "counting",
    "data.eval": "counting_eval",
    "data.system_prompt": "",
    "data.max_prompt_tokens": 40,
    "reward.fn": "digit_share",
    "reward.workers": 0,
    "rollout.prompts": 2,
    "rollout.group_size": 2,
    "rollout.max_new_tokens": 4,
    "optim.micro_batch_tokens": 96,  # One bucket size, so one compiled training pass.
    "mesh.fsdp": 1,
    "check.tokens": 10,
}


def build_small_flags(command):
    """Flags that make a documented `command` run a built-in model for one or two steps."""
    is_continued = "--config.steps" in command or "--config.branch_from" in command
    settings = SMALL_SETTINGS | {"steps": 2 if is_continued else 1}
    if not re.search(r"--config\.model\.name|--config colours", command):
        settings["model.name"] = "tiny"
    return [f"--config.{name}={value}" for name, value in settings.items()]


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized_programs", "portable_backend")
def test_python_example_trains_and_exports(monkeypatch):
    load_config = jaxrl.load_config
    monkeypatch.setattr(
        jaxrl,
        "load_config",
        lambda recipe, overrides: load_config(recipe, overrides | SMALL_SETTINGS),
    )
    exec(get_code_blocks("training.md", "python")[0], namespace := {})
    assert namespace["trainer"].step == 10
    assert Path("out/doubles/model.safetensors").exists()


def test_function_tool_example_returns_results_and_rewards():
    Path("shop.py").write_text(get_code_blocks("tools.md", "python")[0])
    for language in ("csv", "yaml"):
        Path(f"shop.{language}").write_text(get_code_blocks("tools.md", language)[0])
    config = jaxrl.load_config("shop.yaml")
    calls = format_tool_call("price", item="tea") + format_tool_call("price", item="cake")
    correct, incorrect = run_scripted_episodes(
        [calls, "It is 10."], config.rollout.tools, config.data.train, config.reward.fn
    )
    assert (get_tool_results(correct), correct.reward, incorrect.reward) == (["3", "7"], 1, 0)


def test_environment_example_ends_episode_with_reward():
    exec(get_code_blocks("tools.md", "python")[1], namespace := {})
    turns = ["Hm.", *(format_tool_call("guess", number=number) for number in (9, 3))]
    rows = [{"prompt": "Hi", "answer": "3"}]
    [episode] = run_scripted_episodes(
        turns, [namespace["Guess"]], rows, settings={"tools.workers": -1}
    )
    assert (get_tool_results(episode), episode.reward, episode.stop) == (["lower"], 0.9, "done")


def test_judge_example_parses_score_or_returns_none(monkeypatch):
    def handle_request(request):
        content = "7, I think" if b"Paris" in request.content else "Hm."
        return httpx.Response(200, json={"choices": [{"message": {"content": content}}]})

    client = functools.partial(httpx.AsyncClient, transport=httpx.MockTransport(handle_request))
    monkeypatch.setattr(httpx, "AsyncClient", client)
    monkeypatch.setenv("JUDGE_URL", "http://127.0.0.1")
    exec(get_code_blocks("rewards.md", "python")[1], namespace := {})
    scores = [asyncio.run(namespace["judge"]("Where?", answer)) for answer in ("Paris", "")]
    assert scores == [7 / 9, None]


@pytest.mark.parametrize("page", ["training.md", "data.md", "rewards.md", "migrating.md"])
def test_yaml_examples_load_and_change_settings(page):
    default_config = jaxrl.load_config(None, {"run_dir": "runs/recipe"})
    recipes = get_code_blocks(page, "yaml")
    assert recipes
    for recipe in recipes:
        Path("recipe.yaml").write_text(recipe)
        assert jaxrl.load_config("recipe.yaml") != default_config


def test_docs_refer_only_to_existing_settings_and_links():
    sections = "model|data|algo|optim|rollout|mesh|mismatch|checkpoint|eval|log|reward|tools"
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        text = page.read_text()
        names = re.findall(rf"(?:--config\.|`)((?:{sections})\.\w+)", text)
        if page.name != "migrating.md":  # It also lists the settings of other trainers.
            assert {name for name in names if not name.endswith(".py")} <= {*SETTINGS, PRESET}, page
        for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, (page, target)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimized_programs", "portable_backend")
@pytest.mark.parametrize("page", ["../README.md", "training.md", "runs.md", "models.md"])
def test_documented_commands_run_with_small_settings(page):
    lines = "".join(get_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    if page == "runs.md":
        lines.insert(0, "python -m jaxrl.train --config quickstart --config.run_dir=runs/a")
    # Buckets and the server have their own tests.
    commands = [line for line in lines if re.match(r"python -m jaxrl\.(?!serve|.*gs://)", line)]
    assert commands
    for command in commands:
        _, _, module, *arguments = shlex.split(command, comments=True)
        flags = build_small_flags(command) if "--config" in arguments else []
        importlib.import_module(module).main([*arguments, *flags])
