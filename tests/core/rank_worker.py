"""The same work on any number of ranks. test_ranks.py compares two ranks' results with one's."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

import dpo_tr
from helpers import dpo_metrics, example, gradients, logits, prompts_of, save, sft_loss, three_pairs
from runtime import ranks
from runtime.log import is_main
from runtime.settings import Sampling
from sample import Sampler, sample
from training import sharding
from training.metrics import of_replies
from weights import checkpoint

CONFIG = dpo_tr.Config(model="", data="")


def work(folder, out, dtype):
    source = checkpoint.read(folder)
    moved = replace(source, weights={name: weight * 0.9 for name, weight in source.weights.items()})
    policy, reference = sharding.load(source, dtype, recompute=True), sharding.load(moved, dtype, frozen=True)
    optimizer, sampler = sharding.adamw(policy, 0.01), Sampler(source, dtype)
    rows = policy.model.embed_tokens.weight
    results = {"local_rows": len(rows.to_local() if isinstance(rows, DTensor) else rows)}

    results["sft"] = sft_loss(policy, [example(6, 1, seed=1), example(2, 9, seed=2)], 100), gradients(policy)
    for name, pairs, budget in [
        ("dpo", three_pairs(), 100),
        ("uneven", three_pairs(), 1),
        ("idle", three_pairs()[:1], 100),
    ]:
        loss = dpo_metrics(policy, reference, pairs, replace(CONFIG, micro_batch_tokens=budget))["loss"]
        results[name] = loss, gradients(policy)

    prompts = prompts_of([{"prompt": "a"}], source, "auto")
    samples = sample(sampler, prompts, Sampling(k=8, max_new_tokens=10))
    results["replies"] = [reply.example.ids.tolist() for reply in samples]
    prompts = [prompts_of([{"prompt": "a"}], source, mode)[0] for mode in ("think", "direct") * 2]
    samples = sample(sampler, prompts, Sampling(max_new_tokens=3))  # dealt so that each rank has one mode
    scored = [replace(reply, row=reply.row | {"reward": 0.0}) for reply in samples]
    results["think_rate"] = of_replies(scored)["think_rate"]

    dpo_metrics(policy, reference, three_pairs(), CONFIG)
    results["grad_norm"] = sharding.step(policy, optimizer, CONFIG.clip)
    sharding.copy_weights(policy, sampler)
    results["logits"] = logits(sampler.model, list(range(4, 20))).cpu()
    save(policy, source, out / "model")
    return results


if __name__ == "__main__":
    with ranks.joined():
        results = work(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
        if is_main():
            torch.save(results, Path(sys.argv[2], "results.pt"))
