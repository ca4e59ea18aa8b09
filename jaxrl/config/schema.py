"""The typed config: every setting with its default, its limits and its description."""

import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo

from jaxrl.config.lists import join_list

MAX_TOKENS = 2**20
_MAX_INTEGER = 2**63 - 1


def _define_immutable(default: Any, description: str, **limits: Any) -> Any:
    """Declares a setting that is fixed for the lifetime of a run."""
    return Field(default, description=description, **limits)


def _define_mutable(default: Any, description: str, **limits: Any) -> Any:
    """Declares a setting that may change when a run resumes."""
    return Field(default, description=description, json_schema_extra={"mutable": True}, **limits)


def _join_entries(value: Any) -> Any:
    """Converts a list, a mapping of names to entries, or a number to the text form of a list."""
    if isinstance(value, Mapping) and all(isinstance(v, str | os.PathLike) for v in value.values()):
        return join_list(f"{name}={entry}" for name, entry in value.items())
    entries = [value] if isinstance(value, numbers.Real) else value
    is_list = isinstance(entries, list | tuple)
    if is_list and all(isinstance(entry, str | os.PathLike | numbers.Real) for entry in entries):
        return join_list(map(str, entries))
    return value


def _validate_axis_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("must be at least 1, or -1 for the remaining devices")
    return size


# Run directories and ConfigDict recipes hold lists as text. `split_list` returns the entries.
ListText = Annotated[str, pydantic.BeforeValidator(_join_entries)]
AxisSize = Annotated[int, pydantic.AfterValidator(_validate_axis_size)]
TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DecayRate = Annotated[float, Field(ge=0, lt=1)]
TimeoutSeconds = Annotated[float, Field(gt=0, le=86400)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid",
        validate_assignment=True,
        strict=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def to_dict(self) -> dict[str, Any]:
        """Unlike `model_dump`, this leaves the user's objects in `reward.kwargs` unconverted."""
        return {k: v.to_dict() if isinstance(v, Section) else v for k, v in self}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _coerce_value(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Applies the lossless conversions that strict mode omits, such as "1e3" to 1000."""
        expected_type = cls.model_fields[info.field_name or ""].annotation
        if expected_type is str and (value is None or isinstance(value, os.PathLike)):
            return os.fspath(value or "")
        if expected_type not in (int, float) or isinstance(value, bool):
            return value
        try:
            number = int(value) if isinstance(value, numbers.Integral) else float(value)
        except TypeError, ValueError:
            return value
        if abs(number) > _MAX_INTEGER and (expected_type is int or isinstance(number, int)):
            raise ValueError(f"must be within ±{_MAX_INTEGER:.3g}")
        return int(number) if expected_type is int and number.is_integer() else number


class PolicyConfig(Section):
    name: str = _define_immutable(
        "", "Hub id, directory, or a built-in random model: `tiny` or `tiny-vl`"
    )
    dtype: Literal["bfloat16", "float32"] = _define_immutable(
        "bfloat16",
        "Compute dtype: `bfloat16` or `float32`. Master weights and optimizer state are float32",
    )
    lora_rank: int = _define_immutable(
        0, "Above 0: train only LoRA adapters of this rank", ge=0, le=1024
    )
    lora_alpha: PositiveFloat = _define_immutable(
        32.0, "The adapters are scaled by `lora_alpha / lora_rank`"
    )
    train_tower: bool = _define_immutable(
        True, "Train the vision encoder too. It is always frozen under LoRA"
    )
    random_weights: bool = _define_immutable(
        False, "Use the model's config and tokenizer with random weights"
    )
    kernels: str = _define_mutable(
        "auto",
        "A backend's name. `auto` selects the fastest that passes the batch-invariance check",
    )

    @property
    def checkpoint_settings(self) -> dict[str, Any]:
        """The settings that must be equal between the writer and a reader of a checkpoint."""
        others = ("lora_alpha", "dtype") if self.lora_rank else ("train_tower",)
        return {name: getattr(self, name) for name in ("lora_rank", *others)}


class DataConfig(Section):
    train: ListText = _define_mutable("", "Files, globs, hub datasets or built-in datasets")
    eval: ListText = _define_mutable(
        "", "Evaluation sets, each as `source` or `name=source`. Empty: no evaluation"
    )
    prompt_key: str = _define_immutable(
        "", "The prompt column. Empty: `prompt`, `messages`, `question` or `problem`"
    )
    answer_key: str = _define_immutable(
        "", "The answer column. Empty: `reward_model.ground_truth`, `answer`, `label` or `solution`"
    )
    image_key: str = _define_immutable("", "The image column. Empty: `images` or `image`")
    max_pixels: NonNegativeInt = _define_immutable(
        0, "Larger images are scaled down to this pixel count. 0: the model's limit"
    )
    system_prompt: str = _define_immutable(
        "", "Prepended to each prompt that has no system message"
    )
    template_kwargs: dict[str, Any] = _define_immutable(
        {}, "Chat template variables, such as `enable_thinking`"
    )
    max_prompt_tokens: TokenCount = _define_immutable(
        1024, "Prompts that are longer after rendering are dropped"
    )
    shuffle: bool = _define_immutable(True, "Shuffle the rows each epoch, using `seed`")


class RewardConfig(Section):
    fn: ListText = _define_immutable("", "Built-in names, `file.py:function` or `module:function`")
    weights: ListText = _define_immutable("", "One weight for each function. Empty: all 1")
    kwargs: dict[str, Any] = _define_immutable(
        {}, "Keyword arguments for reward functions, like verl's `reward_kwargs`"
    )
    strings: bool = _define_immutable(
        False, "Pass `prompts` and `completions` as text, as Tunix does"
    )
    timeout: TimeoutSeconds = _define_mutable(30.0, "Timeout of one call, in seconds")
    workers: int = _define_mutable(
        4,
        "Worker processes for each function. 0: threads in the trainer, which cannot be killed",
        ge=0,
        le=256,
    )


class RolloutConfig(Section):
    prompts: PositiveInt = _define_immutable(8, "Prompts per step")
    group_size: PositiveInt = _define_immutable(8, "Samples per prompt")
    max_new_tokens: TokenCount = _define_immutable(
        512, "Maximum tokens after the prompt, including tool results"
    )
    temperature: PositiveFloat = _define_immutable(1.0, "Divides the logits")
    top_k: NonNegativeInt = _define_immutable(
        0, "Keep this many of the most probable tokens. 0: all"
    )
    top_p: float = _define_immutable(
        1.0,
        "Keep the smallest set of the most probable tokens with this total probability",
        gt=0,
        le=1,
    )
    repetition_penalty: PositiveFloat = _define_immutable(
        1.0, "Above 1: lowers the logits of tokens that occur earlier in the episode"
    )
    slots: int = _define_mutable(
        0, "Decode batch size, summed over replicas. 0: planned from memory", ge=0, le=2**16
    )
    cache_tokens: NonNegativeInt = _define_mutable(
        0, "KV cache capacity of each replica, raised to fit one episode. 0: planned from memory"
    )
    tools: ListText = _define_mutable(
        "", "Functions and environments as `file.py:name`, or a verl tool YAML"
    )
    max_turns: PositiveInt = _define_immutable(
        8, "Maximum assistant turns in an episode with tools"
    )


class ToolsConfig(Section):
    call_form: Literal["auto", "hermes", "llama3", "xml"] = _define_immutable(
        "auto", "Tool-call format: `hermes`, `llama3` or `xml`. `auto` follows the chat template"
    )
    max_calls: PositiveInt = _define_immutable(16, "Maximum calls that are executed in one turn")
    max_result_chars: PositiveInt = _define_immutable(2000, "Longer results are truncated")
    reward_weight: float = _define_immutable(0.0, "Weight of tool rewards in the episode's reward")
    timeout: TimeoutSeconds = _define_mutable(30.0, "Timeout of one call, in seconds")
    concurrency: int = _define_mutable(256, "Maximum concurrent calls of each tool", ge=1, le=4096)
    workers: int = _define_mutable(
        -1,
        "-1: one worker process for all tools. 0: threads in the trainer, which cannot be killed. "
        "Above 0: this many processes for each function",
        ge=-1,
        le=256,
    )
    verl_lifetime: Literal["auto", "call", "episode"] = _define_mutable(
        "auto",
        "Lifetime of a verl tool instance: one `call` or one `episode`. `auto`: an episode if the "
        "tool has `calc_reward`",
    )


class AlgoConfig(Section):
    advantage: Literal["grpo", "dr_grpo", "rloo"] = _define_immutable(
        "grpo", "Advantage estimator: `grpo`, `dr_grpo` or `rloo`"
    )
    loss: Literal["clip", "gspo", "cispo"] = _define_immutable(
        "clip", "Policy loss: `clip`, `gspo` or `cispo`"
    )
    average: Literal["token", "sequence", "sequence_sum", "budget"] = _define_immutable(
        "token", "Loss aggregation: `token`, `sequence`, `sequence_sum` or `budget`"
    )
    clip_low: NonNegativeFloat = _define_immutable(
        0.2, "The importance ratio is clipped at `1 - clip_low`"
    )
    clip_high: NonNegativeFloat = _define_immutable(
        0.2, "The importance ratio is clipped at `1 + clip_high`"
    )
    kl_coef: NonNegativeFloat = _define_immutable(
        0.0, "Weight of the KL divergence from the initial model"
    )
    kl_estimator: Literal["low_var_kl", "k2", "k1"] = _define_immutable(
        "low_var_kl", "`low_var_kl` or `k2` in the loss, or `k1` as a reward penalty"
    )
    entropy_coef: NonNegativeFloat = _define_immutable(0.0, "Weight of the entropy bonus")
    minibatches: PositiveInt = _define_immutable(
        1, "Optimizer steps per pass over a rollout, each on complete groups"
    )
    epochs: PositiveInt = _define_immutable(1, "Passes over each rollout")
    sampling_rounds: PositiveInt = _define_immutable(
        1, "Dynamic sampling: maximum batches sampled to replace groups with zero reward variance"
    )
    overlong_share: Fraction = _define_immutable(
        0.0, "Completions that reach this final fraction of `rollout.max_new_tokens` are penalized"
    )
    overlong_penalty: NonNegativeFloat = _define_immutable(
        1.0, "The overlong penalty at `rollout.max_new_tokens`"
    )
    drop_truncated: bool = _define_immutable(False, "Exclude truncated completions from the loss")


class OptimizerConfig(Section):
    learning_rate: NonNegativeFloat = _define_immutable(1e-6, "Peak learning rate of AdamW")
    warmup_steps: NonNegativeInt = _define_immutable(0, "Steps of linear warmup")
    schedule: Literal["constant", "linear", "cosine"] = _define_immutable(
        "constant", "Schedule after the warmup: `constant`, `linear` or `cosine`"
    )
    final_rate_share: Fraction = _define_immutable(
        0.0, "Final learning rate, as a fraction of the peak"
    )
    weight_decay: NonNegativeFloat = _define_immutable(
        0.0, "AdamW weight decay, applied to every trainable weight"
    )
    b1: DecayRate = _define_immutable(0.9, "Decay rate of Adam's first moment")
    b2: DecayRate = _define_immutable(0.999, "Decay rate of Adam's second moment")
    clip_norm: NonNegativeFloat = _define_immutable(
        1.0, "Maximum global gradient norm. 0: no clipping"
    )
    micro_batch_tokens: NonNegativeInt = _define_mutable(
        0,
        "Tokens in a micro-batch on each replica, raised to fit one episode. 0: planned from "
        "memory",
    )


class MeshConfig(Section):
    data: AxisSize = _define_mutable(1, "Data parallelism: copies of the weights")
    fsdp: AxisSize = _define_mutable(
        -1, "Shards the weights, the optimizer state and the batch. -1: all remaining devices"
    )
    tensor: AxisSize = _define_mutable(
        1, "Tensor parallelism: shards the output features of each matmul"
    )

    @pydantic.model_validator(mode="after")
    def _validate_inferred_axes(self) -> Self:
        if [self.data, self.fsdp, self.tensor].count(-1) > 1:
            raise ValueError("may have -1 for only one of mesh.data, mesh.fsdp and mesh.tensor")
        return self


class MismatchConfig(Section):
    tolerance: NonNegativeFloat = _define_mutable(
        0.0,
        "0: any bitwise difference stops the run. Above 0: the maximum mean absolute difference, "
        "with importance correction below it",
    )
    max_weight: float = _define_mutable(2.0, "Upper limit of that importance weight", ge=1)
    check_all: bool = _define_mutable(
        False, "Check every episode, at the cost of an extra forward pass"
    )


class CheckpointConfig(Section):
    every: NonNegativeInt = _define_mutable(
        50, "Steps between checkpoints. The last step is always saved"
    )
    keep: PositiveInt = _define_mutable(
        2, "Number of latest checkpoints that are kept, besides the best"
    )


class EvalConfig(Section):
    every: NonNegativeInt = _define_mutable(
        50, "Steps between evaluations, besides the first and the last"
    )
    temperature: NonNegativeFloat = _define_mutable(0.0, "0: greedy decoding")
    samples: PositiveInt = _define_mutable(1, "Samples per evaluation prompt")
    max_new_tokens: int = _define_mutable(0, "0: `rollout.max_new_tokens`", ge=0, le=MAX_TOKENS)
    pass_reward: float = _define_mutable(1.0, "Minimum reward of a passing sample, for pass@k")
    reward_name: str = _define_mutable(
        "", "The reward function that decides pass@k and `best`. With several, pass@k requires it"
    )


class CheckConfig(Section):
    tokens: PositiveInt = _define_mutable(100_000, "Tokens that `jaxrl.check` samples and compares")


class LogConfig(Section):
    episodes: int = _define_mutable(16, "Episodes saved per step. -1: all", ge=-1)
    profile_step: NonNegativeInt = _define_mutable(
        0, "A step to profile, for XProf or Perfetto. 0: none"
    )
    wandb: str = _define_mutable("", "A Weights & Biases project, as `project` or `entity/project`")


class Config(Section):
    run_dir: str = _define_mutable(
        "", "The run directory, local or in `gs://`. Empty: `runs/` and the recipe's name"
    )
    branch_from: str = _define_mutable(
        "", "Start from another run's checkpoint: `runs/a`, `runs/a@40` or `runs/a@best`"
    )
    accept_changes: bool = _define_mutable(
        False,
        "Resume once although reward code, tool code, columns or reference weights have changed",
    )
    seed: int = _define_immutable(0, "Seeds the data order and sampling", ge=0, lt=2**32)
    steps: NonNegativeInt = _define_mutable(
        100, "Number of rollout batches. Raising it continues a finished run"
    )
    epochs: NonNegativeFloat = _define_mutable(
        0.0, "Passes over the training data, instead of `steps`"
    )
    model: PolicyConfig
    data: DataConfig
    reward: RewardConfig
    rollout: RolloutConfig
    tools: ToolsConfig
    algo: AlgoConfig
    optim: OptimizerConfig
    mesh: MeshConfig
    mismatch: MismatchConfig
    checkpoint: CheckpointConfig
    eval: EvalConfig
    check: CheckConfig
    log: LogConfig

    @property
    def eval_max_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    @property
    def updates_per_step(self) -> int:
        return min(self.algo.minibatches, self.rollout.prompts) * self.algo.epochs


def _iterate_settings(section: Any, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if field.is_required():
            yield from _iterate_settings(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


SETTINGS = dict(_iterate_settings(Config))  # by dotted name
IMMUTABLE_KEYS = {key for key, field in SETTINGS.items() if not field.json_schema_extra}
MAPPING_KEYS = tuple(key for key, field in SETTINGS.items() if isinstance(field.default, dict))
PRESET = "algo.preset"  # Not a setting: it expands to one entry of PRESETS.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"algo.advantage": "dr_grpo", "algo.average": "budget"},
    "rloo": {"algo.advantage": "rloo", "algo.average": "sequence_sum"},
    "dapo": {"algo.clip_high": 0.28, "algo.sampling_rounds": 10, "algo.overlong_share": 0.2},
    "gspo": {
        "algo.loss": "gspo",
        "algo.average": "sequence",
        "algo.clip_low": 3e-4,
        "algo.clip_high": 4e-4,
    },
    "cispo": {"algo.loss": "cispo", "algo.clip_low": 1.0, "algo.clip_high": 4.0},
}
