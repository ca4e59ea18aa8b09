"""Responds to each assistant turn with tool results or with the environment's reply."""

import asyncio
import concurrent.futures
import contextlib
import copy
import functools
import json
import logging
from collections.abc import Callable, Iterator, Sequence

from jaxrl.config.schema import Config, ToolsConfig
from jaxrl.data.chat import ChatRenderer, drop_nulls
from jaxrl.data.columns import get_column
from jaxrl.episode import Episode, Message, Stop
from jaxrl.errors import escape_control_characters
from jaxrl.tools.call_formats import detect_call_form
from jaxrl.tools.host import MAX_ERROR_CHARS, StateLostError, ToolHost, ToolOutput, load_host
from jaxrl.tools.parsers import ToolCall, parse_tool_calls
from jaxrl.tools.session import ToolProvider, ToolSession
from jaxrl.workers import executors
from jaxrl.workers.code_snapshot import CodeSnapshot, hash_text
from jaxrl.workers.invocation import CallError, CallTimeoutError

log = logging.getLogger(__name__)
# How long an interrupted rollout waits for running calls, and then again for `close`.
_INTERRUPT_TIMEOUT_SECONDS = 3.0
_ISOLATED_WORKER_COUNT = 8  # started only after the shared worker is lost


def record_turn(episode: Episode, chat: ChatRenderer) -> None:
    """Decodes the last turn into `episode.completion` and `episode.messages`."""
    episode.completion = chat.decode(episode.tokens[episode.turns[-1]])
    episode.messages.append({"role": "assistant", "content": episode.completion})


class ToolLoop:
    def __init__(
        self, providers: Sequence[ToolProvider], chat: ChatRenderer, config: Config
    ) -> None:
        self._providers, self._chat, self._config = providers, chat, config.tools
        self._max_turns = config.rollout.max_turns
        self._provider_indices = {
            name: index for index, provider in enumerate(providers) for name in provider.tool_names
        }
        self._call_form: str = config.tools.call_form
        if self._call_form == "auto" and self._provider_indices:
            self._call_form = detect_call_form(chat)
        chat.validate_renders_role("tool" if self._provider_indices else "user")
        self._sessions: dict[Episode, list[ToolSession]] = {}
        self._failed_tool_names: set[str] = set()
        self._semaphores = [asyncio.Semaphore(config.tools.concurrency) for _ in providers]
        self._executor = _create_host_executor(providers, config.tools)

    def compute_code_fingerprints(self) -> dict[str, str]:
        """A hash of each tool's code and schema, by tool name or as `environment`."""
        return {
            "environment" if provider.is_environment else provider.tool_names[0]: (
                hash_text(provider.code.fingerprint + json.dumps(provider.schemas, default=str))
            )
            for provider in self._providers
        }

    def get_column_names(self) -> set[str] | None:
        """The keys of `Record.columns` that the tools read, or None if they may read all."""
        name_sets = [provider.column_names for provider in self._providers]
        return None if None in name_sets else set().union(*filter(None, name_sets))

    @contextlib.contextmanager
    def open_session(
        self, max_new_tokens: int
    ) -> Iterator[Callable[[Episode], concurrent.futures.Future[None]]]:
        """Yields the sampler's callback for a finished turn. Closes every instance on exit."""
        responses: list[concurrent.futures.Future[None]] = []
        # The workers' loop must not run user code. Otherwise, using it saves two thread switches.
        is_local = isinstance(self._executor, executors.ThreadExecutor)
        loop_name = "tools" if is_local else executors.WORKER_LOOP

        def submit_turn(episode: Episode) -> concurrent.futures.Future[None]:
            response = self._handle_turn(episode, max_new_tokens)
            responses.append(executors.run_in_background(loop_name, response))
            return responses[-1]

        timeout_seconds: float | None = _INTERRUPT_TIMEOUT_SECONDS
        try:
            yield submit_turn
            timeout_seconds = None
        finally:
            # Running calls get time to finish: canceling one might leak an instance it creates.
            for response in concurrent.futures.wait(responses, timeout_seconds).not_done:
                response.cancel()
            close_futures = [
                executors.run_in_background(loop_name, self._close_sessions(episode))
                for episode in list(self._sessions)
            ]
            concurrent.futures.wait(close_futures, timeout_seconds)

    async def _handle_turn(self, episode: Episode, max_new_tokens: int) -> None:
        record_turn(episode, self._chat)
        try:
            if episode not in self._sessions:
                await self._open_sessions(episode)
            if episode.stop == Stop.EOS and (replies := await self._compute_replies(episode)):
                self._append_replies(episode, replies, max_new_tokens)
        except CallError as error:
            _record_failure(episode, error)
        if episode.stop:
            await asyncio.shield(self._close_sessions(episode))

    async def _open_sessions(self, episode: Episode) -> None:
        self._sessions[episode] = [
            provider.session_class(provider, i, self._executor, self._semaphores[i], episode)
            for i, provider in enumerate(self._providers)
        ]
        for session in self._sessions[episode]:
            episode.scores[session.score_name] = 0.0
            if session.provider.is_stateful:
                await session.call_method("open_instance", *session.open_arguments)

    async def _close_sessions(self, episode: Episode) -> None:
        for session in self._sessions.pop(episode, ()):
            try:
                if session.provider.is_stateful:
                    _add_tool_reward(session, await session.call_method("close_instance"))
            except CallError as error:
                _record_failure(episode, error)
        if episode.stop == Stop.ERROR:  # a partial sum is not the episode's score
            episode.scores = dict.fromkeys(episode.scores)

    async def _compute_replies(self, episode: Episode) -> list[Message]:
        """The messages that follow the last turn. If there are none, `episode.stop` is final."""
        calls, is_last_turn = self._parse_turn(episode), len(episode.turns) == self._max_turns
        if calls and is_last_turn:
            episode.stop = Stop.TURNS
            return []
        if calls:
            tasks = [
                asyncio.create_task(self._run_call(episode, index, call))
                for index, call in enumerate(calls)
            ]
            await asyncio.gather(*tasks, return_exceptions=True)  # all finish before `close`
            outputs = [task.result() for task in tasks]
            replies = [self._build_message("tool", output.text or "") for _, output in outputs]
            episode.tool_rewards += [o.reward for _, o in outputs if o.reward is not None]
        else:
            outputs = [
                (session, await session.call_method("reply_to_turn", episode.completion))
                for session in self._sessions[episode]
                if session.provider.is_environment
            ]
            replies = [
                self._build_message("user", o.text) for _, o in outputs if o.text is not None
            ]
        for session, output in outputs:  # in call order, regardless of completion order
            if session:
                _add_tool_reward(session, output)
        if any(output.done for _, output in outputs):
            episode.stop = Stop.DONE
        elif replies and is_last_turn:
            episode.stop = Stop.TURNS
        return replies if episode.stop == Stop.EOS else []

    def _parse_turn(self, episode: Episode) -> list[ToolCall]:
        """The last turn's calls. If all are valid, they also become its message's `tool_calls`."""
        if not self._provider_indices:
            return []
        turn = episode.turns[-1]
        preceding_text, text = (
            self._chat.decode(tokens, keep_special=True)
            for tokens in (episode.tokens[: turn.start][-8:], episode.tokens[turn])
        )
        is_thinking = preceding_text.rstrip().endswith("<think>")
        content, calls = parse_tool_calls(text, self._call_form, is_thinking, self._chat.tools)
        if calls and not any(call.parse_error for call in calls):
            entries = [
                {"type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments, _ in calls
            ]
            episode.messages[-1] = {"role": "assistant", "content": content, "tool_calls": entries}
        return calls

    async def _run_call(
        self, episode: Episode, index: int, call: ToolCall
    ) -> tuple[ToolSession | None, ToolOutput]:
        """Runs the turn's call number `index`. A failure becomes an error message for the model."""
        episode.tool_calls += 1
        # A verl row can restrict the tools.
        selection = drop_nulls(get_column(episode.columns, "extra_info.tool_selection"))
        names = [name for name in self._provider_indices if not selection or name in selection]
        try:
            if call.parse_error:
                raise CallError(f"the call is malformed: {call.parse_error}")
            if call.name not in names:
                raise CallError(f"unknown tool {call.name:.40}; use {', '.join(names)}")
            if index >= self._config.max_calls:
                raise CallError(f"at most {self._config.max_calls} calls are run in a turn")
            session = self._sessions[episode][self._provider_indices[call.name]]
            return session, await session.call_tool(call.name, copy.deepcopy(call.arguments))
        except StateLostError:
            raise
        except CallError as error:
            episode.tool_errors += 1
            is_tool_failure = error.traceback_text or isinstance(error, CallTimeoutError)
            if is_tool_failure and call.name not in self._failed_tool_names:
                self._failed_tool_names.add(call.name)
                log.warning(
                    "The tool %s failed. Later failures are only counted in tools/errors. %.300s",
                    call.name,
                    escape_control_characters(error),
                )
            # verl does not run these calls, and so lists no reward for them.
            reward = None if call.parse_error or index >= self._config.max_calls else 0.0
            return None, ToolOutput(f"Error: {error!s:.{MAX_ERROR_CHARS}}", reward)

    def _build_message(self, role: str, text: str) -> Message:
        if len(text) > self._config.max_result_chars and role == "tool":
            text = f"{text[: self._config.max_result_chars]}... [cut]"
        return {"role": role, "content": text.encode(errors="replace").decode()}

    def _append_replies(
        self, episode: Episode, replies: list[Message], max_new_tokens: int
    ) -> None:
        tokens = self._chat.render_turn_suffix(replies)
        if len(episode.new_tokens) + len(tokens) >= max_new_tokens:
            episode.stop = Stop.LENGTH
        else:
            episode.extend(tokens)
            episode.messages += replies
            episode.stop = None


def _create_host_executor(
    providers: Sequence[ToolProvider], config: ToolsConfig
) -> executors.Executor:
    """An executor of one `ToolHost` for all the providers that have no process pool."""
    hosted = {index: p for index, p in enumerate(providers) if not p.process_pool}
    tools = {index: (p.hosted_class, p.code.value) for index, p in hosted.items()}
    loaders = {index: (p.hosted_class, p.code.load) for index, p in hosted.items()}
    code = CodeSnapshot(
        value=ToolHost(tools, config.timeout, saves_state=False),
        load=functools.partial(load_host, loaders, config.timeout),
        sources={name: file for p in hosted.values() for name, file in p.code.sources.items()},
    )
    options = executors.ExecutorOptions(
        config.timeout,
        worker_count=_ISOLATED_WORKER_COUNT if hosted and config.workers else 0,
        max_concurrency=config.concurrency * len(providers),
        max_shared_attempts=2,
        function_enforces_timeout=True,
    )
    return executors.create_executor(code, options, "A tool", "tools.timeout")


def _record_failure(episode: Episode, error: CallError) -> None:
    episode.stop = Stop.ERROR
    episode.error = episode.error or f"{error}\n{error.traceback_text}".strip()


def _add_tool_reward(session: ToolSession, output: ToolOutput) -> None:
    if output.reward_error:
        raise CallError(output.reward_error)
    scores, name = session.episode.scores, session.score_name
    scores[name] = (scores.get(name) or 0.0) + (output.reward or 0.0)
