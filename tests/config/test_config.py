import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import UsageError, load_config
from jaxrl.cli import parse_config
from jaxrl.config.lists import split_list
from jaxrl.config.loader import build_config, flatten_settings, list_recipes
from jaxrl.config.schema import SETTINGS
from jaxrl.data.sources import parse_evaluation_sets


def parse_arguments(*arguments):
    return parse_config("test", "", ["--config", "tiny", *arguments])


@pytest.mark.parametrize("name", list_recipes())
def test_builtin_recipe_round_trips_through_yaml(name):
    config = load_config(name)
    assert config.run_dir == f"runs/{name}"
    Path("saved.yaml").write_text(yaml.safe_dump(config.to_dict()))
    assert load_config("saved.yaml") == config


def test_recipe_changes_only_its_own_settings():
    Path("a.yaml").write_text("optim: {learning_rate: 2e-6}\nsteps: 1e3\ndata: {eval: }")
    Path("a.py").write_text(
        "import jaxrl\n"
        "def get_config():\n"
        "    config = jaxrl.load_config()\n"
        "    config.optim.learning_rate, config.steps, config.run_dir = 2e-6, 1000, 'runs/a'\n"
        "    return config\n"
    )
    changed = {
        (k, v) for k, v in flatten_settings(load_config("a.yaml")) if v != SETTINGS[k].default
    }
    assert changed == {("optim.learning_rate", 2e-6), ("steps", 1000), ("run_dir", "runs/a")}
    assert load_config("a.py") == load_config("a.yaml")


def test_override_is_converted_to_setting_type():
    config = parse_arguments(
        "--config.optim.learning_rate=2e-6",
        "--config.mesh.fsdp",
        "-1",
        "--config.rollout.temperature=2",
        "--config.data.shuffle=False",
        "--config.data.eval=",
        "--config.data.template_kwargs.enable_thinking=false",
    )
    assert (config.optim.learning_rate, config.mesh.fsdp, config.data.eval) == (2e-6, -1, "")
    assert type(config.rollout.temperature) is float
    assert config.data.shuffle is config.data.template_kwargs["enable_thinking"] is False


@given(st.text(min_size=1))
def test_text_override_is_not_parsed(text):
    assert parse_arguments(f"--config.data.train={text}").data.train == text


@given(st.sampled_from(sorted(SETTINGS)), st.text("0123456789.-+e[]{}:naif ", max_size=6))
def test_override_is_accepted_or_error_names_setting(key, text):
    try:
        config = parse_arguments(f"--config.{key}={text}")
    except UsageError as error:
        message = str(error)
        assert key in message
    else:
        assert type(dict(flatten_settings(config))[key]) is type(SETTINGS[key].default)
        assert build_config(config) == config


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.optim.learnig_rate=1", "Did you mean optim.learning_rate?"),
        ("--config.model=gpt", "model is a section"),
        ("--config.steps=many", "steps must be a valid integer, not 'many'"),
        ("--config.steps=1.5", "steps must be a valid integer"),
        ("--config.steps=true", "steps must be a valid integer"),
        ("--config.optim.learning_rate=nan", "optim.learning_rate must be a finite number"),
        ("--config.rollout.temperature=0", "rollout.temperature must be greater than 0"),
        ("--config.rollout.top_p=1.5", "rollout.top_p must be less than or equal to 1, not 1.5"),
        ("--config.model.dtype=float16", "model.dtype must be 'bfloat16' or 'float32'"),
        ("--config.mesh.data=0", "mesh.data must be at least 1"),
        ("--config.steps", "--config.steps needs a value"),
        ("--steps=3", "--config.NAME=VALUE"),
        ("--config=quickstrat", "Did you mean quickstart?"),
    ],
)
def test_parse_config_names_invalid_setting(argument, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_arguments(argument)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "steps: [", "a.yaml"),
        ("a.yaml", "- steps", "mapping of settings"),
        ("a.yaml", "rollout: {groupsize: 4}", "Did you mean rollout.group_size?"),
        ("a.py", "x = 1", "has no get_config"),
        ("a.py", "\n1 / 0", "a.py, line 2: ZeroDivisionError"),
        ("a.py", "def get_config(): pass", "mapping of settings"),
    ],
)
def test_load_config_reports_invalid_recipe(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        load_config(name)


def test_loaded_config_rejects_unknown_names_except_template_kwargs():
    config = load_config("tiny")
    config.data.template_kwargs.enable_thinking = False
    assert build_config(config).data.template_kwargs == {"enable_thinking": False}
    with pytest.raises(AttributeError, match="group_size"):
        config.rollout.groupsize = 4


def test_settings_page_matches_schema():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    rows = [f"| `{key}` | `{s.default!r}` | {s.description} |" for key, s in SETTINGS.items()]
    assert [line for line in page.splitlines() if line.startswith("| `")] == rows


def test_preset_does_not_override_explicit_settings():
    algo = parse_arguments("--config.algo.clip_high=0.5", "--config.algo.preset=DAPO").algo
    assert (algo.clip_high, algo.sampling_rounds) == (0.5, 10)
    assert build_config({"algo": algo}, {"algo.preset": "grpo"}).algo == build_config().algo
    with pytest.raises(UsageError, match=r"algo\.preset must be one of grpo"):
        parse_arguments("--config.algo.preset=ppo")


def test_list_setting_accepts_yaml_lists_and_mappings():
    Path("a.yaml").write_text("data: {eval: {a: 1.csv, b: 2.csv}}\nreward: {weights: [1, 0.5]}")
    config = load_config("a.yaml")
    assert (config.data.eval, config.reward.weights) == ("a=1.csv,b=2.csv", "1,0.5")


def load_yaml(text):
    Path("a.yaml").write_text(text)
    return load_config("a.yaml")


ALIAS_CHAIN = "\n".join(f"n{i + 1}: &n{i + 1} [*n{i}, *n{i}]" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "algo: {epochs: 2}\nsteps: 1\nalgo: {kl_coef: 1}",
            "line 3: algo is already set on line 1",
        ),
        ("algo: {epochs: 2, epochs: 3}", "algo.epochs is already set"),
        ("algo: {epochs: 2}\nalgo.epochs: 3", "algo.epochs is set both"),
        ("data: &loop {template_kwargs: {x: [*loop]}}", "alias of a value that contains it"),
        (f"n0: &n0 [1]\n{ALIAS_CHAIN}", "expands to over 100,000 values"),
        ("- " * 2000, "levels deep"),
        ("seed: 1" + "0" * 350, "seed must be within"),
        ("epochs: 1" + "0" * 350, "epochs must be within"),
        ("steps: 1e30", "steps must be within"),
        ("steps: 0x" + "f" * 5000, "steps has more than 1000 digits"),
        ("steps: 1:30", "steps must be a valid integer"),
        ("steps: !!bool maybe", "invalid YAML"),
        ("data: {template_kwargs: {a: {b.c: 1}}}", "must be text without a dot"),
        ("data: {eval: {a: [1.csv, 2.csv]}}", "data.eval must be a valid string"),
        ("data:\n  system_prompt: Answer after #### please", "Put the text in quotes"),
    ],
    ids=lambda value: value[:30],
)
def test_load_config_rejects_ambiguous_or_oversized_yaml(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_yaml(text)


@pytest.mark.parametrize("text", ["9" * 400, "9" * 5000, "&a [*a]", "2024-13-45"], ids=len)
def test_parse_config_names_setting_when_value_is_unreadable(text):
    with pytest.raises(UsageError, match="steps"):
        parse_arguments(f"--config.steps={text}")


def test_load_config_follows_yaml_1_2_scalars():
    config = load_yaml(
        "steps: 010\n"
        "optim:\n"
        "rollout: &lengths {max_new_tokens: 9}\n"
        "eval: {<<: *lengths, max_new_tokens: 5}\n"
        "reward: {kwargs: {tolerance: 1e-3, tag: '1e-3', on: 1}}\n"
        "data:\n  system_prompt: Be brief.  # a comment\n"
    )
    assert (config.steps, config.eval.max_new_tokens) == (10, 5)
    assert config.reward.kwargs.to_dict() == {"tolerance": 0.001, "tag": "1e-3", "on": 1}
    assert config.data.system_prompt == "Be brief."


@given(st.lists(st.text('ab ,"\\').map(str.strip).filter(bool), max_size=4))
def test_list_setting_preserves_entries_with_commas(paths):
    config = load_config(None, {"data.train": paths})
    assert split_list(load_yaml(yaml.safe_dump(config.to_dict())).data.train) == paths


def test_evaluation_sets_preserve_pattern_with_comma():
    config = load_yaml("data: {eval: {easy: 'a, b/*.csv', hard: c.csv}}")
    sets = parse_evaluation_sets(config.data.eval)
    assert [*map(split_list, sets.values())] == [["a, b/*.csv"], ["c.csv"]]
