"""Tunix's GRPOLearner on one workload, in float32, since it has no separate compute dtype."""

import functools

from benchmarks import workloads  # First, because it records the start time.

# isort: split

import huggingface_hub
import jax
import numpy as np
import optax
import qwix
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout.base_rollout import RolloutConfig

workload, questions, step_count = workloads.parse_arguments()
timer = workloads.StepTimer()
model_directory = huggingface_hub.snapshot_download(
    workloads.MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]
)
hf_config = transformers.AutoConfig.from_pretrained(model_directory)
theta = hf_config.rope_parameters["rope_theta"]
# Tunix 0.1.7 ignores the config's RoPE theta, and masks every token that equals the pad token.
llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=theta)
tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory, pad_token="<empty_output>")
mesh = jax.make_mesh((jax.device_count(), 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)


def load_model():
    config = llama.ModelConfig(
        num_layers=hf_config.num_hidden_layers,
        vocab_size=hf_config.vocab_size,
        embed_dim=hf_config.hidden_size,
        hidden_dim=hf_config.intermediate_size,
        num_heads=hf_config.num_attention_heads,
        head_dim=hf_config.head_dim,
        num_kv_heads=hf_config.num_key_value_heads,
        rope_theta=theta,
        norm_eps=hf_config.rms_norm_eps,
        weight_tying=hf_config.tie_word_embeddings,
    )
    return create_model_from_safe_tensors(model_directory, config, mesh, jax.numpy.float32)


class TimedCluster(rl_cluster.RLCluster):
    def generate(self, *arguments, **options):
        output = super().generate(*arguments, **options)
        # A batch decodes until its longest sequence ends, so truncating now costs the same.
        output.tokens = [
            ids[: workload.get_token_limit(index)] for index, ids in enumerate(output.tokens)
        ]
        # It drops the stop token, which jaxrl and TRL count.
        timer.finish_sampling(
            sum(
                min(len(ids) + 1, workload.get_token_limit(i))
                for i, ids in enumerate(output.tokens)
            )
        )
        return output


class TimedLearner(grpo_learner.GRPOLearner):
    def _run_global_step(self, *arguments, **options):
        super()._run_global_step(*arguments, **options)
        jax.block_until_ready(nnx.state(self.rl_cluster.actor_trainer.model))
        timer.finish_step()


def compute_rewards(prompts, completions, **_):
    return [*map(workloads.compute_reward, completions)]


actor = load_model()
if workload.lora_rank:
    provider = qwix.LoraProvider(module_path=".*_proj", rank=workload.lora_rank, alpha=32)
    actor = qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))
chats = [[{"role": "user", "content": question}] for question in questions]
prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
max_prompt_length = max(len(tokenizer.encode(prompt)) for prompt in prompts)
settings = rl_cluster.ClusterConfig(
    role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
    rollout_engine="vanilla",
    rollout_config=RolloutConfig(
        max_tokens_to_generate=workload.max_new_tokens,
        max_prompt_length=max_prompt_length,
        kv_cache_size=max_prompt_length + workload.max_new_tokens,
        temperature=1.0,
        eos_tokens=[tokenizer.eos_token_id],
    ),
    training_config=rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(workloads.LEARNING_RATE)
        ),
        max_steps=step_count,
        eval_every_n_steps=step_count + 1,
        mini_batch_size=workload.prompt_count,
        rollout_micro_batch_size=workload.prompt_count,
        compute_logps_micro_batch_size=1,
        train_micro_batch_size=1,
    ),
)
reference = load_model() if workload.kl_coef else None
cluster = TimedCluster(
    actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=settings
)
algorithm = grpo_learner.GRPOConfig(
    num_generations=workload.group_size, beta=workload.kl_coef, loss_agg_mode="token-mean"
)
learner = TimedLearner(rl_cluster=cluster, reward_fns=[compute_rewards], algo_config=algorithm)
with mesh:
    learner.train([{"prompts": batch} for batch in np.array(prompts).reshape(step_count, -1)])
timer.print_report()
