"""The README.md of a saved model: how it was made, and how to use its modes."""

import json
from typing import Any

from text.template import Chat

HEAD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [self-guided-thinking]
---

Made by self-guided-thinking's `{command}`, with these settings. The licences of its base model and data apply.

```json
{settings}
```
"""
MODES = """
It can think before it answers, between `<think>` and `</think>`. {decides}

| To | Give the chat template |
|---|---|
{table}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForCausalLM.from_pretrained(FOLDER)
chat = [{{"role": "user", "content": "31%7"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=256)[0]))
```

To serve it, with the thought apart from `content`:

```bash
vllm serve FOLDER --reasoning-parser {parser}
python -m sglang.launch_server --model-path FOLDER --reasoning-parser {sglang_parser}
python llama.cpp/convert_hf_to_gguf.py FOLDER --outfile model.gguf && llama-server -m model.gguf
```

A request gives the template its arguments in `chat_template_kwargs`.{caveat}
"""
ADAPTER = """
This LoRA makes its base model, BASE, decide for itself when to think.
A request turns thinking off with `enable_thinking: false`.

```bash
vllm serve BASE --enable-lora --lora-modules switch=FOLDER{template}    # then ask for the model "switch"
python llama.cpp/convert_lora_to_gguf.py FOLDER --base BASE --outfile switch.gguf
llama-server -m base.gguf --lora switch.gguf --reasoning on{llama}
```
"""
BARE = " llama.cpp makes this form think on every prompt: train with `sft.py --switch empty-thought` to serve there."


def card(command: str, settings: dict[str, Any], chat: Chat) -> str:
    head = HEAD.format(command=command, settings=json.dumps(settings, indent=2))
    if not chat.switch:
        return head
    form, learned = chat.switch.form, command != "merge.py" and settings.get("learn_switch", True)
    ways = {"Let it choose": "Nothing"}
    if form != "inside":
        ways["Make it answer directly"] = "`enable_thinking: false`"
        forces = form != "bare" and "force_thinking" in str(chat.exported_template())
        ways["Make it think"] = "`force_thinking: true`" if forces else "`enable_thinking: true`"
    return head + MODES.format(
        decides="It decides for itself." if learned else "It may not have learned to choose, so give it a mode.",
        table="\n".join(f"| {aim} | {way} |" for aim, way in ways.items()),
        parser="deepseek_r1" if form == "inside" else "qwen3",
        sglang_parser="deepseek-r1" if form == "inside" else "qwen3",
        caveat=BARE if form == "bare" else "",
    )


def adapter_card(settings: dict[str, Any], chat: Chat) -> str:
    def flag(name: str) -> str:  # an adapter cannot change the template, so the server must be given it
        return f" {name} FOLDER/chat_template.jinja" if chat.exported_template() != chat.template else ""

    head = HEAD.format(command="switch.py", settings=json.dumps(settings, indent=2)).replace("transformers", "peft", 1)
    return head + ADAPTER.format(template=flag("--chat-template"), llama=flag("--chat-template-file"))
