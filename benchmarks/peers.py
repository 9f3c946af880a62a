"""The peers, on the job that cpu.py sends to stdin. This imports nothing of ours, so any environment runs it."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

Job = dict[str, Any]
Result = tuple[float, int]  # the seconds taken, and the tokens that counted


def load(job: Job) -> Any:
    dtype = torch.bfloat16 if job["dtype"] == "bf16" else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)


def generate(job: Job, tokenizer: Any) -> Result:
    model, stop = load(job), tokenizer.eos_token_id
    options = job["options"] | {"eos_token_id": stop, "pad_token_id": stop, "num_return_sequences": job["k"]}
    batch = tokenizer.pad({"input_ids": job["prompts"]}, padding_side="left", return_tensors="pt")
    began = time.perf_counter()
    replies = model.generate(**batch, do_sample=True, top_k=0, **options)[:, batch["input_ids"].shape[1] :].tolist()
    return time.perf_counter() - began, sum(reply.index(stop) + 1 if stop in reply else len(reply) for reply in replies)


def openvino(job: Job, tokenizer: Any) -> Result:
    import openvino_genai as genai
    from openvino import Tensor

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 2048  # GB, and tokens
    scheduler.enable_prefix_caching = job["shared"]
    pipeline = genai.ContinuousBatchingPipeline(job["gguf"], scheduler, "CPU", {"KV_CACHE_PRECISION": job["cache"]})
    options = job["options"] | {"num_return_sequences": job["k"], "stop_token_ids": {tokenizer.eos_token_id}}
    prompts = [Tensor(torch.tensor([ids]).numpy()) for ids in job["prompts"]]
    sampling = partial(genai.GenerationConfig, do_sample=True, **options)
    settings = [sampling(rng_seed=1000 * job["seed"] + n) for n in range(len(prompts))]
    backwards = [Tensor(torch.tensor([ids[::-1]]).numpy()) for ids in job["prompts"]]  # to warm up, but cache no prompt
    pipeline.generate(backwards, [genai.GenerationConfig(max_new_tokens=2)] * len(prompts))
    began = time.perf_counter()
    results = pipeline.generate(prompts, settings)
    return time.perf_counter() - began, sum(len(reply) for result in results for reply in result.m_generation_ids)


def trainer_options(job: Job) -> Job:
    plain = {"use_cpu": True, "gradient_checkpointing": False, "num_train_epochs": 1, "save_strategy": "no"}
    plain |= {"bf16": job["dtype"] == "mixed", "output_dir": job["out"], "seed": job["seed"], "report_to": []}
    return plain | job["options"]


def adapters(job: Job) -> Any:
    """None without LoRA."""
    from trl import ModelConfig, get_peft_config

    lora = ModelConfig(use_peft=job["lora"] > 0, lora_r=job["lora"], lora_dropout=0, lora_target_modules="all-linear")
    return get_peft_config(lora)


def sft(job: Job, tokenizer: Any) -> Result:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    settings, rows = SFTConfig(completion_only_loss=True, **trainer_options(job)), Dataset.from_list(job["rows"])
    trainer = SFTTrainer(load(job), settings, train_dataset=rows, processing_class=tokenizer, peft_config=adapters(job))
    tokens = sum(len(row["input_ids"]) for row in trainer.train_dataset)
    assert tokens == sum(len(row["input_ids"]) for row in job["rows"])  # nothing was cut
    return trainer.train().metrics["train_runtime"], tokens


def dpo(job: Job, tokenizer: Any) -> Result:
    from datasets import Dataset
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    lengths: list[int] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        stop = tokenizer.eos_token_id
        lengths.extend(ids.index(stop) + 1 if stop in ids else len(ids) for ids in completion_ids)
        return [len(completion[0]["content"]) for completion in completions]

    settings, rows = OnlineDPOConfig(**trainer_options(job)), Dataset.from_list(job["rows"])
    inputs = {"train_dataset": rows, "processing_class": tokenizer, "peft_config": adapters(job)}
    trainer = OnlineDPOTrainer(load(job), None if job["lora"] else load(job), reward, settings, **inputs)
    seconds = trainer.train().metrics["train_runtime"]
    assert len(lengths) == 2 * len(rows)
    return seconds, sum(lengths)


if __name__ == "__main__":
    job = json.load(sys.stdin)
    torch.manual_seed(job["seed"])
    torch.ones(1 << 30)  # have memory at hand: the first touch of a page is slow
    task = {"generate": generate, "openvino": openvino, "sft": sft, "dpo": dpo}[job["task"]]
    result = task(job, transformers.AutoTokenizer.from_pretrained(job["model"]))
    Path(job["out"], "result.json").write_text(json.dumps(result))
