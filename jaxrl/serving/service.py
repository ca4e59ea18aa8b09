"""JetStream's gRPC service, on top of the engine.

JetStream's own driver cannot reject a request or free the slot of a cancelled one, and it decodes
one token at a time, which breaks characters that span two tokens.
"""

import concurrent.futures
import contextlib
import dataclasses
import queue
import threading
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
from jetstream.core.proto import jetstream_pb2 as messages
from jetstream.core.proto import jetstream_pb2_grpc as stubs
from tokenizers.decoders import DecodeStream

from jaxrl.errors import UsageError
from jaxrl.serving.engine import Engine, Prefix

MAX_CONCURRENT_REQUESTS = 1024  # running or waiting
_BATCHING_TIMEOUT_SECONDS = 0.02  # An idle server waits this long for further requests.


@dataclasses.dataclass
class _Request:
    prefix: Prefix
    # Chunks of sampled ids, terminated by None.
    output: queue.SimpleQueue[list[int] | None] = dataclasses.field(
        default_factory=queue.SimpleQueue
    )
    is_cancelled: bool = False

    def cancel_request(self) -> None:
        self.is_cancelled = True
        self.output.put(None)


class Service(stubs.OrchestratorServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self.stop_event = threading.Event()

    def HealthCheck(self, request: Any, context: grpc.ServicerContext) -> Any:
        return messages.HealthCheckResponse(is_live=not self.stop_event.is_set())

    def Decode(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        is_text = request.WhichOneof("content") != "token_content"
        try:
            pending = _Request(self._build_prefix(request, is_text))
        except UsageError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if not context.add_callback(pending.cancel_request):
            return
        self._waiting.put(pending)
        chat, stream = self._engine.tokenizer.chat, DecodeStream(skip_special_tokens=True)
        completion: list[int] = []
        sent_length = 0
        for chunk in iter(pending.output.get, None):
            completion += (token_ids := [token for token in chunk if token not in chat.stop_ids])
            pieces = (stream.step(chat.tokenizer.backend_tokenizer, token) for token in token_ids)
            text = "".join(filter(None, pieces)) if is_text else ""
            sent_length += len(text)
            yield _build_response(text, token_ids)
        if is_text and (remainder := chat.decode(np.array(completion, int))[sent_length:]):
            yield _build_response(remainder, [])

    def run_decode_loop(self) -> None:
        """Serves requests until `stop_event` is set."""
        engine, params = self._engine, self._engine.load_params()
        state, running = engine.init_decode_state(), dict[int, _Request]()
        while not self.stop_event.is_set():
            free_slots = [s for s in range(engine.max_concurrent_decodes) if s not in running]
            for slot, request in zip(free_slots, self._poll_requests(not running), strict=False):
                running[slot], state = request, engine.insert(request.prefix, state, slot)
            if not running:
                continue
            state, result = engine.generate(params, state)
            for slot, request in list(running.items()):
                output = result.get_result_at_slot(slot)
                request.output.put(output.tokens[output.valid > 0].tolist())
                if request.is_cancelled or slot not in state.sequences:
                    engine.free_slot(state, slot)
                    running.pop(slot).output.put(None)

    def _build_prefix(self, request: Any, is_text: bool) -> Prefix:
        tokens = np.array(request.token_content.token_ids, np.int32)
        if is_text:
            tokens, _ = self._engine.tokenizer.encode(request.text_content.text)
        prefix = self._engine.prefill(
            padded_tokens=tokens, true_length=len(tokens), max_tokens=request.max_tokens
        )
        if prefix.validation_error:
            raise UsageError(prefix.validation_error)
        return prefix

    def _poll_requests(self, is_idle: bool) -> Iterator[_Request]:
        with contextlib.suppress(queue.Empty):
            while True:
                if not (
                    request := self._waiting.get(is_idle, _BATCHING_TIMEOUT_SECONDS)
                ).is_cancelled:
                    yield request


@contextlib.contextmanager
def start_server(service: Service, host: str, port: int) -> Iterator[str]:
    """Accepts requests for `Service.run_decode_loop`, and yields the address. Port 0 is any."""
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS),
        # gRPC would otherwise share the port, and its requests, with another server.
        options=[("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=MAX_CONCURRENT_REQUESTS,
    )
    stubs.add_OrchestratorServicer_to_server(service, server)
    host = f"[{host}]" if ":" in host and "[" not in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError as error:
        raise UsageError(f"Cannot listen on {host}:{port}. Choose another --port.") from error
    server.start()
    try:
        yield f"{host}:{port}"
    finally:
        server.stop(grace=None).wait()


def _build_response(text: str, token_ids: list[int]) -> Any:
    content = messages.DecodeResponse.StreamContent
    sample = content.Sample(text=text, token_ids=token_ids)
    return messages.DecodeResponse(stream_content=content(samples=[sample]))
