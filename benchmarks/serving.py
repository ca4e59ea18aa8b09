"""Compares gRPC serving with direct sampling: `python -m benchmarks.serving GSM8K_FILE`."""

import concurrent.futures
import statistics
import sys
import threading
import time

import grpc
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

from benchmarks import workloads
from jaxrl import Episode, serve
from jaxrl.sampler.sampler import GenerationOptions
from jaxrl.serving.engine import Engine
from jaxrl.serving.service import Service, start_server

MAX_NEW_TOKENS, CLIENT_COUNT = 64, 16


def main(gsm8k_path: str) -> None:
    questions = workloads.Workload(CLIENT_COUNT).list_questions(gsm8k_path, step_count=1)
    limits = {
        "rollout.slots": CLIENT_COUNT,
        "eval.max_new_tokens": MAX_NEW_TOKENS,
        "data.max_prompt_tokens": 256,
    }
    plan, policy = serve.load(workloads.MODEL, overrides=limits)
    service = Service(engine := Engine((plan, policy), serve.DECODE_STEPS_PER_CALL))

    def count_sampled_tokens() -> int:
        prompts = (engine.tokenizer.encode(question)[0] for question in questions)
        groups = [[Episode.from_prompt(tokens, row=0, sample=0)] for tokens in prompts]
        sampler = plan.build_sampler(policy, GenerationOptions(MAX_NEW_TOKENS, 0, (0, 0, 0)))
        return sum(len(episode.logprobs) for episode in sampler.generate_episodes(groups))

    def count_response_tokens(question: str) -> int:
        responses = client.Decode(jetstream_pb2.DecodeRequest(text_content={"text": question}))
        return sum(len(response.stream_content.samples[0].token_ids) for response in responses)

    def count_served_tokens() -> int:
        with concurrent.futures.ThreadPoolExecutor(CLIENT_COUNT) as pool:
            return sum(pool.map(count_response_tokens, questions))

    counters = {"Sampler": count_sampled_tokens, "Server": count_served_tokens}
    rates = {name: [] for name in counters}
    threading.Thread(target=service.run_decode_loop, daemon=True).start()
    with start_server(service, "127.0.0.1", 0) as address:
        channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        client = jetstream_pb2_grpc.OrchestratorStub(channel)
        for name in [*counters] * 4:
            start_time = time.perf_counter()
            rates[name].append(counters[name]() / (time.perf_counter() - start_time))
    service.stop_event.set()
    for name, (_warm_up, *steady_rates) in rates.items():
        print(f"{name}: {statistics.median(steady_rates):.0f} tokens/s")


if __name__ == "__main__":
    main(sys.argv[1])
