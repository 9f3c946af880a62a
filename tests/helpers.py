"""Small models made by transformers, and ways to run our commands."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import processors

import dpo_tr
import sft
from ops.attention import packed_attention
from ops.packing import Example, flatten
from ops.shards import gather
from runtime import ranks
from runtime.device import device
from runtime.flags import flags_of, parse
from runtime.log import UserError
from sample import Sampler
from text.prompts import Sample, encode_prompts
from training import sharding
from training.batches import detached, totals
from training.pairs import Pair
from training.variants import Variants
from weights import checkpoint, export, toy
from weights.hybrid import with_switch

ROOT = Path(__file__).parent.parent
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant\n\n{% endif %}"
)


def save_tokenizer(folder):
    """Shaped like Llama 3's: both the template and the tokenizer add a BOS, and there are no think tags."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = toy.byte_tokenizer(["user", " the"], ["<|bos|>", "<|head|>", "<|eot|>", "<|pad|>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    names = {"bos_token": "<|bos|>", "eos_token": "<|eot|>", "pad_token": "<|pad|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=HEADERS, **names).save_pretrained(folder)


def save_random(folder, family="qwen3", kind="CausalLM", shard="1GB", **overrides):
    """Save a random transformers model with a tokenizer, and return the model."""
    import transformers

    sizes = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 3}
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(family, **sizes | overrides)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(settings).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        elif "bias" in name:
            parameter.data.normal_(0, 0.5)
    model.save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return model


def save(model, source, folder):
    trained = replace(source, weights=sharding.weights_to_save(model, source))
    ranks.once(lambda: export.write(folder, trained, export.generation_settings(source, 0.7), ""))


def whole(source, **options):
    return Sampler(source, **options).model


def prompts_of(rows, source, mode):
    return encode_prompts(rows, source.chat, source.config.context, mode)


def sft_metrics(model, examples, config):
    """An update's metrics. Its gradient is left in the model."""
    shares = []
    for terms in sft.losses(model, examples, config):
        if torch.is_grad_enabled():
            sharding.backward(sft.objective(terms, model, config))
        shares.append(detached(terms))
    return totals(shares)


def sft_loss(model, examples, budget):
    return sft_metrics(model, examples, sft.Config(model="", data="", micro_batch_tokens=budget))["loss"]


def dpo_metrics(policy, reference, pairs, config, **options):
    shares = []
    for terms in dpo_tr.losses(policy, reference, pairs, config.alpha, config, Variants(config, **options)):
        sharding.backward(terms["loss"])
        shares.append(detached(terms))
    return totals(shares)


def pair_losses(log_ratios, pairs, config):
    return dpo_tr.pair_losses(log_ratios, pairs, config.alpha, config, Variants(config))


def halves(pairs):
    return [half for pair in pairs for half in pair.examples]


def interrupt(monkeypatch, owner, name, call, action=None):
    """On that call of a function, first do `action`, or else crash."""
    real, calls = getattr(owner, name), []

    def counted(*args, **options):
        calls.append(args)
        if len(calls) == call:
            if not action:
                raise KeyboardInterrupt
            action()
        return real(*args, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def save_hybrid(folder, form="bare", **overrides):
    save_random(folder / "base", **overrides)
    source = with_switch(checkpoint.read(str(folder / "base")), form)
    save(sharding.load(source), source, folder / "model")
    return str(folder / "model")


def hf_model(folder):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(name for names in info.values() for name in names if ".visual." not in name), info
    return model.eval()


def hf_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def hf_reply_logprob(model, example):
    ids = torch.tensor(example.ids).long()
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
    return logprobs[example.prompt_length - 1 :].sum()


@torch.no_grad()
def logits(model, *sequences):
    tokens, positions = flatten(sequences, device())
    return model(tokens, positions, packed_attention([len(ids) for ids in sequences], device()))


def gradients(model):
    result = {name: gather(parameter.grad).cpu() for name, parameter in model.named_parameters()}
    model.zero_grad()
    return result


def example(prompt_length, reply_length, seed=0):
    return Example(np.random.default_rng(seed).integers(4, 250, prompt_length + reply_length), prompt_length)


def reply(mode, reward=0.0, error=None, length=4, seed=0):
    finish = "length" if error == "cut off" else "stop"
    row = {"mode": mode, "reward": reward, "format_error": error, "finish": finish, "tokens": length}
    row["thought_tokens"] = length * (mode == "think")
    return Sample(row, example(3, length, seed))


def three_pairs():
    return [
        Pair(reply("think", length=9, seed=1), reply("direct", length=1, seed=2), 1.0),
        Pair(reply("direct", length=2, seed=3), reply("think", length=6, seed=4), 0.5),
        Pair(reply("think", length=5, seed=5), reply("think", length=7, seed=6), 1.0),
    ]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, thought=None):
    return {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def command(module, **flags):
    """Run a command in this process, through its real flag parser."""
    argv = flags_of(flags)
    module.main(parse(module.Config, module.__name__.rpartition(".")[2], argv))


def in_process(script, argv):
    """What a pipeline's `launch` does, without a new process."""
    module = import_module(script)
    try:
        module.main(parse(module.Config, script, argv))
    except UserError:
        traceback.print_exc()
        return 1
    return 0


def recipe(**flags):
    """Follow train.sh's recipe, with each command in this process. Returns their flags."""
    from recipes import experiment

    with patch("recipes.pipeline.launch", side_effect=in_process) as launched:
        command(experiment, **flags)
    return [parse(import_module(name).Config, name, argv) for (name, argv), _ in launched.call_args_list]


def launch(script, *args, ranks=None, **options):
    """Run a script in a new process, under torchrun if `ranks` is given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    argv = [sys.executable, *torchrun, str(ROOT / script), *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=280, **options)


def write_parquet(path, rows):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def completion(content, finish="stop", **fields):
    return {"choices": [{"message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}]}


def can_sandbox():
    """Is bubblewrap here, and does this machine let it make namespaces? Many containers do not."""
    plain = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(plain, capture_output=True).returncode == 0


def unpack(name):
    """What an earlier release stored, into the current folder."""
    with tarfile.open(ROOT / f"tests/core/{name}.tar.gz") as archive:
        archive.extractall(filter="data")


@contextmanager
def serving(*words):
    """A client of llama-server."""
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*words, "--port", str(port), "-t", "1"], stderr=subprocess.DEVNULL) as process:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            while not answers(client):
                assert process.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def answers(client):
    import openai

    try:
        return client.with_options(max_retries=0).completions.create(model="", prompt="a", max_tokens=1)
    except openai.APIError:
        return False


def copy_of_project(folder, *left_out):
    """`left_out` are names at its root."""
    made = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build")
    return Path(
        shutil.copytree(
            ROOT, folder, ignore=lambda at, names: {*made(at, names), *(left_out if at == str(ROOT) else ())}
        )
    )
