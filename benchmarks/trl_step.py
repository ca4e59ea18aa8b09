"""TRL's GRPOTrainer on one workload. The option `continuous` enables its continuous batching."""

import os
import sys
import tempfile

from benchmarks import workloads

# Spinning OpenMP threads slow it down on a shared machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import datasets
import peft
import torch
import transformers
import trl
from trl.trainer import grpo_trainer

workload, questions, step_count = workloads.parse_arguments()
timer = workloads.StepTimer()
# cuDNN's attention builds a new plan for each key length, and so at every decode step.
torch.backends.cuda.enable_cudnn_sdp(False)


class TimerCallback(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        timer.start_step()

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        timer.finish_step()


class TimedTrainer(trl.GRPOTrainer):
    def _generate_single_turn(self, *arguments, **options):
        completions, *rest = super()._generate_single_turn(*arguments, **options)
        # A batch decodes until its longest sequence ends, so truncating now costs the same.
        completions = [
            ids[: workload.get_token_limit(index)] for index, ids in enumerate(completions)
        ]
        timer.finish_sampling(sum(map(len, completions)))
        return completions, *rest

    def _tool_call_loop(self, *arguments):
        is_sampled, *rest = super()._tool_call_loop(*arguments)
        timer.finish_sampling(sum(map(sum, is_sampled)))
        return is_sampled, *rest


def go_on() -> str:
    """Asks for more."""
    return workloads.REPLY


def parse_as_tool_call(tokenizer, ids, **_):
    call = {"type": "function", "function": {"name": "go_on", "arguments": {}}}
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return {"role": "assistant", "content": text, "tool_calls": [call]}


def compute_rewards(completions, **_):
    return [workloads.compute_reward(turns[-1]["content"]) for turns in completions]


rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
model, processor, extra_settings = workload.model_name, None, {}
if workload.max_turns > 1:  # Every turn counts as a call, because the model knows no tools.
    processor = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    processor.response_template, grpo_trainer.parse_response = {}, parse_as_tool_call
    grpo_trainer.supports_tool_calling = lambda _: True
    grpo_trainer.is_chat_template_prefix_preserving = lambda _: True
    stop_ids = [processor.eos_token_id, processor.convert_tokens_to_ids(".")]
    extra_settings = {"generation_kwargs": {"eos_token_id": stop_ids}}
    extra_settings |= {"max_tool_calling_iterations": workload.max_turns - 1}
if workload.image_size:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    # The video processor needs torchvision, and is not used.
    transformers.Qwen3VLProcessor.check_argument_for_proper_class = lambda *_: None
    image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)
    template = tokenizer.chat_template
    processor = transformers.Qwen3VLProcessor(image_processor, tokenizer, chat_template=template)
    if not workload.preset:
        rows = [{"prompt": [{"role": "user", "content": "What?"}]}] * len(rows)
    images = workload.create_images(len(rows))
    rows = [row | {"image": image} for row, image in zip(rows, images, strict=True)]
    # A random model would sample the image placeholder, which transformers rejects.
    extra_settings = {"generation_kwargs": {"suppress_tokens": [processor.image_token_id]}}
if workload.is_random:
    processor = processor or transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    model_class = transformers.AutoModelForCausalLM
    if workload.image_size:
        model_class = transformers.AutoModelForImageTextToText
    # As in jaxrl, trained weights are float32 and a frozen base is bf16.
    dtype = torch.bfloat16 if workload.lora_rank else torch.float32
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = model_class.from_config(transformers.AutoConfig.from_pretrained(model), dtype=dtype)
    if workload.kl_coef:  # TRL loads the reference model from the model's directory.
        model.save_pretrained(workload.model_name)

with tempfile.TemporaryDirectory() as output_directory:
    settings = trl.GRPOConfig(
        output_directory,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16", False),
        model_init_kwargs=None if workload.is_random else {"dtype": torch.float32},
        gradient_checkpointing=False,
        per_device_train_batch_size=workload.trl_micro_batch_size,
        gradient_accumulation_steps=workload.prompt_count
        * workload.group_size
        // workload.trl_micro_batch_size,
        num_generations=workload.group_size,
        max_completion_length=workload.max_new_tokens,
        top_k=workload.top_k,
        top_p=workload.top_p,
        beta=workload.kl_coef,
        learning_rate=workloads.LEARNING_RATE,
        max_steps=step_count,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_transformers_continuous_batching="continuous" in sys.argv[4:],
        **extra_settings,
    )
    adapters = peft.LoraConfig(r=workload.lora_rank or 1, target_modules="all-linear")
    trainer = TimedTrainer(
        model,
        compute_rewards,
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
        callbacks=[TimerCallback()],
        peft_config=adapters if workload.lora_rank else None,
        tools=[go_on] if workload.max_turns > 1 else None,
    )
    if workload.max_turns > 1:
        trainer.eos_token_ids = stop_ids
    trainer.train()
is_gpu = torch.cuda.is_available()
timer.print_report(**{"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if is_gpu else {})
