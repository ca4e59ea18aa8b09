"""The server, through JetStream's own client: `make test-serve`."""

import concurrent.futures
import contextlib
import logging
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest

from jaxrl import UsageError, serve
from jaxrl.sampler.model_runner import ModelRunner
from tests.support.helpers import make_trainer
from tests.support.manual import get_code_blocks

pytest.importorskip("jetstream", reason="needs jaxrl[serve]")

import grpc
import portpicker
from jetstream.core.proto import jetstream_pb2 as messages
from jetstream.core.proto import jetstream_pb2_grpc as stubs

from jaxrl.serving.engine import Engine
from jaxrl.serving.service import Service, start_server

PROMPTS = [f"Tell me about {'é' * index} {index}" for index in range(16)]


class TrainedRun(NamedTuple):
    run_dir: str
    export_directory: str
    completions: list[str]  # greedy, for each of `PROMPTS`


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    trainer = make_trainer({"run_dir": str(directory / "run"), "steps": 1})
    trainer.fit()
    trainer.export(directory / "export")
    completions = [*map(trainer.generate, PROMPTS)]
    return TrainedRun(str(directory / "run"), str(directory / "export"), completions)


@contextlib.contextmanager
def connect_client(address):
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield stubs.OrchestratorStub(channel)


@contextlib.contextmanager
def run_service(service):
    with start_server(service, "127.0.0.1", 0) as address, connect_client(address) as client:
        (thread := threading.Thread(target=service.run_decode_loop)).start()
        try:
            yield client, address
        finally:
            service.stop_event.set()
            thread.join()


def send_request(client, text=None, tokens=None, **fields):
    if text is not None:
        fields["text_content"] = {"text": text}
    if tokens is not None:
        fields["token_content"] = {"token_ids": tokens}
    return client.Decode(messages.DecodeRequest(**fields), timeout=300)


def read_text(stream):
    return "".join(response.stream_content.samples[0].text for response in stream)


def read_token_ids(stream):
    return [token for response in stream for token in response.stream_content.samples[0].token_ids]


def test_serve_command_matches_generate_for_16_concurrent_clients(trained_run):
    _, export_directory, expected = trained_run
    limits = ["eval.max_new_tokens=40", "data.max_prompt_tokens=192", "mesh.fsdp=2"]
    command = [sys.executable, "-m", "jaxrl.serve", export_directory, "--port=0"]
    command += [f"--config.{setting}" for setting in (*limits, "rollout.slots=6")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            assert address.startswith("127.0.0.1:")
            with (
                connect_client(address) as client,
                concurrent.futures.ThreadPoolExecutor(16) as pool,
            ):
                example, namespace = get_code_blocks("serving.md", "python")[0], {}
                exec(example.replace("127.0.0.1:9000", address), namespace)
                assert namespace["answer"]
                assert client.HealthCheck(messages.HealthCheckRequest()).is_live
                assert [
                    *pool.map(lambda text: read_text(send_request(client, text)), PROMPTS)
                ] == expected
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    assert len(set(expected)) > 1


def test_invalid_or_cancelled_request_does_not_affect_other_requests(trained_run):
    overrides = {"mesh.fsdp": 1, "rollout.slots": 1, "eval.max_new_tokens": 200_000}
    plan, policy = serve.load(trained_run.run_dir, overrides=overrides)
    # Without stop ids, only a cancellation frees the single slot.
    vars(plan)["model_runner"] = ModelRunner(plan.spec, plan.sampling, (), plan.shapes.sampler)
    service = Service(engine := Engine((plan, policy), steps=8))
    with run_service(service) as (client, address):
        unbounded = send_request(client, PROMPTS[1])
        next(unbounded)
        waiting = send_request(client, PROMPTS[0], max_tokens=40)
        for fields, message in [
            ({"text": "x" * 500}, "max_prompt_tokens is 192"),
            ({"text": " "}, "empty"),
            ({}, "empty"),
            ({"tokens": [5, 9999]}, "from 0 to 257"),
            ({"text": "Hi", "max_tokens": -1}, "max_tokens"),
        ]:
            with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
                read_text(send_request(client, **fields))
        unbounded.cancel()
        assert read_text(waiting).startswith(trained_run.completions[0])

        tokens, _ = engine.tokenizer.encode(PROMPTS[0])
        as_ids, as_text = ({"tokens": tokens.tolist()}, {"text": PROMPTS[0]})
        assert read_token_ids(send_request(client, **as_ids, max_tokens=5)) == read_token_ids(
            send_request(client, **as_text, max_tokens=5)
        )
        with (
            pytest.raises(UsageError, match="Cannot listen"),
            start_server(service, "127.0.0.1", int(address.rpartition(":")[2])),
        ):
            pass


def test_engine_matches_generate_under_jetstream_driver(trained_run, monkeypatch):
    level = logging.root.level
    from jetstream.core import orchestrator, server_lib

    logging.root.setLevel(level)  # The import lowers it.
    monkeypatch.setattr(orchestrator, "delete_pytree", lambda _: None)  # It needs an older jax.
    monkeypatch.setattr(server_lib, "_HOST", "127.0.0.1")
    engine = Engine(serve.load(trained_run.run_dir, overrides={"mesh.fsdp": 1, "rollout.slots": 2}))
    params = [engine.load_params()]
    driver = orchestrator.Driver([engine], [engine], params, params, True, jax_padding=False)
    port = portpicker.pick_unused_port()
    server = server_lib.JetStreamServer(driver, 4, port, grpc.insecure_server_credentials())
    server.start()
    try:
        with connect_client(f"127.0.0.1:{port}") as client:
            ids = [engine.tokenizer.encode(text)[0].tolist() for text in PROMPTS[:3]]
            streams = [send_request(client, tokens=tokens, max_tokens=40) for tokens in ids]
            assert read_token_ids(send_request(client, "x" * 500, max_tokens=40)) == []
            actual = [engine.tokenizer.decode(read_token_ids(stream)) for stream in streams]
            assert actual == trained_run.completions[:3]
    finally:
        server.stop()
