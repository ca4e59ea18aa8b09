"""A run's datasets, chat template, rewards and tools, all validated before any weights load."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.config.schema import Config
from jaxrl.data.chat import ChatRenderer, to_messages
from jaxrl.data.columns import read_records
from jaxrl.data.dataset import PromptDataset
from jaxrl.data.images import find_images
from jaxrl.data.readers import Record
from jaxrl.data.sources import DataSource, parse_evaluation_sets
from jaxrl.distributed import multihost
from jaxrl.models.pretrained import PretrainedModel
from jaxrl.rewards.manager import RewardManager, RewardSpec
from jaxrl.tools.loop import ToolLoop
from jaxrl.tools.providers import load_tool_providers


class Task:
    def __init__(
        self,
        config: Config,
        reward: RewardSpec | Sequence[RewardSpec],
        tools: str | Sequence[Any],
        train_data: DataSource | None,
        eval_data: DataSource | Mapping[str, DataSource],
        model_revision: str | None = None,
    ) -> None:
        # The user's files are read first, so that their errors appear before the model download.
        self._data_config = config.data
        providers = load_tool_providers(tools, config.tools)
        has_tool_rewards = any(p.is_environment or config.tools.reward_weight for p in providers)
        self.rewards = RewardManager(reward, config, has_tool_rewards, multihost.is_primary())
        train_records = None if train_data is None else self._read_records(train_data, "data.train")
        eval_records = {
            name: self._read_records(source, "data.eval")
            for name, source in parse_evaluation_sets(eval_data).items()
        }

        model = PretrainedModel.from_name(config.model.name, model_revision)
        self.model = model.apply_data_settings(config.data)
        schemas = [schema for provider in providers for schema in provider.schemas]
        self.chat = ChatRenderer(
            self.model.tokenizer,
            config.data.template_kwargs,
            self.model.tokenizer_vocab_size,
            self.model.stop_ids,
            schemas,
            config.tools.call_form,
        )
        self.tool_loop = ToolLoop(providers, self.chat, config) if providers else None
        self.tool_names = [name for provider in providers for name in provider.tool_names]
        if train_records:
            self.train = self._build_dataset(train_records, "data.train")
        self.eval_sets = {
            name: self._build_dataset(records, "data.eval")
            for name, records in eval_records.items()
        }
        for function in self.rewards.functions.values():
            function.start_executor()

    def build_prompt_dataset(self, prompt: Any, images: Any = None) -> PromptDataset:
        """A dataset whose only row is `prompt`."""
        messages = to_messages(prompt, self._data_config.system_prompt)
        columns = {"prompt": prompt, "messages": messages}
        return self._build_dataset(
            [Record("the prompt", columns, find_images(prompt, images))], "generate"
        )

    def _read_records(self, source: DataSource, setting: str) -> list[Record]:
        records = read_records(source, setting, self._data_config)
        self.rewards.validate_columns(records)
        return records

    def _build_dataset(self, records: list[Record], setting: str) -> PromptDataset:
        preprocessor = self.model.build_image_preprocessor(self._data_config.max_pixels)
        return PromptDataset(
            records, self.chat, self._data_config.max_prompt_tokens, setting, preprocessor
        )
