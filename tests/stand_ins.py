"""Toys that behave like stock hybrids: they always think, and answer directly when told to. All in transformers."""

import json
import random
import shutil
from statistics import fmean
from threading import Lock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from helpers import hf_model, read_rows, user
from text.rows import grouped

# Like R1's in what matters: the prompt ends inside the thought, and no flag turns thinking off.
R1 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


# Like Qwen3.5's and GLM-4.5's in what matters: one writes either opening itself, and one has a line break before both.
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
QWEN3_5 = TURNS + (
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}{% endif %}"
)
GLM = TURNS + (
    "{% if add_generation_prompt %}<|im_start|>assistant"
    "{{ '\\n<think></think>' if enable_thinking is false }}{% endif %}"
)
LINEAR = {"layer_types": ["full_attention", "linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
LINEAR |= {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
FOREIGN = {
    "qwen3_5": LINEAR,
    "qwen3_5_moe": LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1},
}


def foreign(run, family, folder, steps):
    """A family that model.py cannot run, with the toy's tokenizer, trained from random weights to think always."""
    tokenizer = AutoTokenizer.from_pretrained(run / "sft/model")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
    sizes |= {"eos_token_id": tokenizer.convert_tokens_to_ids("<|im_end|>"), "pad_token_id": tokenizer.pad_token_id}
    sizes |= FOREIGN.get(family, {})
    torch.manual_seed(0)
    if family.startswith("qwen3_5"):  # as on the hub, the text model lies inside a multimodal one
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
        sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
        sizes["rope_parameters"] |= {"mrope_section": [3, 3, 2]}
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(family, text_config=sizes, vision_config=vision)
        )
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    tokenizer.chat_template = GLM if family == "glm4_moe" else QWEN3_5
    tokenizer.save_pretrained(folder)
    train(model, tokenizer, run, steps, 2e-3).save_pretrained(folder)
    return folder


def completions(folder):
    """A server's answer to /v1/completions, by transformers."""
    model, tokenizer, lock = hf_model(folder), AutoTokenizer.from_pretrained(folder), Lock()

    def respond(request):
        prompt, heat = request["prompt"], request["temperature"]
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        options = {"do_sample": heat > 0, "temperature": heat or None, "top_k": None, "top_p": None}
        options |= {"suppress_tokens": list(map(int, request.get("logit_bias", ()))) or None}
        with lock:
            torch.manual_seed(request.get("seed", 0))
            new = model.generate(torch.tensor([ids]), max_new_tokens=request["max_tokens"], **options)[0, len(ids) :]
        stopped = new[-1] in request["stop_token_ids"]
        choice = {
            "text": tokenizer.decode(new[:-1] if stopped else new),
            "finish_reason": "stop" if stopped else "length",
        }
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": len(new)}}

    return respond


def qwen3_template(public_data):
    return json.loads((public_data / "qwen3/Qwen3-0.6B/tokenizer_config.json").read_text())["chat_template"]


def prompt_text(tokenizer, prompt):
    return tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True, tokenize=False)


def make(run, template, folder, steps):
    """Fine-tune the toy in `run` on this template, with no loss on the token that makes a reply direct."""
    shutil.copytree(run / "sft/model", folder)
    (folder / "chat_template.jinja").write_text(template)
    train(hf_model(folder), AutoTokenizer.from_pretrained(folder), run, steps, 1e-3).save_pretrained(folder)
    return folder


def train(model, tokenizer, run, steps, lr):
    template, rng = tokenizer.chat_template, random.Random(0)
    optimizer, rows = torch.optim.AdamW(model.train().parameters(), lr), read_rows(run / "data/sft.jsonl")
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    def example(question, answer):
        prompt, thought = prompt_text(tokenizer, question["content"]), answer.get("reasoning_content")
        start = prompt + {R1: "", QWEN3_5: "", GLM: "\n<think>"}.get(template, "<think>\n")
        rest = f"{thought}\n" if thought else "" if template in (R1, GLM) else "\n"
        gap = "" if template == GLM else "\n\n"
        ids = tokenizer.encode(f"{start}{rest}</think>{gap}{answer['content']}<|im_end|>")
        labels = torch.tensor(ids)
        labels[: len(tokenizer.encode(prompt))] = -100
        if not thought:
            labels[len(tokenizer.encode(start))] = -100
        return torch.tensor(ids), labels

    for _ in range(steps):
        ids, labels = zip(*(example(*row["messages"]) for row in rng.sample(rows, 32)), strict=True)
        padded = torch.nn.utils.rnn.pad_sequence
        model(padded(ids, True), labels=padded(labels, True, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def behaviour(folder, rows, opening=""):
    """By domain, and for `all`: the think rate and the accuracy of four replies a prompt."""
    model, tokenizer, results = hf_model(folder), AutoTokenizer.from_pretrained(folder), []
    torch.manual_seed(0)
    texts = [prompt_text(tokenizer, row["prompt"]) + opening for row in rows]
    inputs = tokenizer(texts * 4, return_tensors="pt", padding=True, padding_side="left")
    outputs = model.generate(**inputs, max_new_tokens=32, do_sample=True, temperature=0.7)
    for row, text in zip(rows * 4, tokenizer.batch_decode(outputs), strict=True):
        thought, _, answer = text.partition("<think>")[2].partition("</think>")
        results.append(
            (row["domain"], bool(thought.strip()), answer.partition("<|im_end|>")[0].strip() == row["answer"])
        )
    parts = grouped(results, lambda result: result[0]) | {"all": results}
    return {
        name: {"thinks": fmean(r[1] for r in part), "right": fmean(r[2] for r in part)} for name, part in parts.items()
    }


# Like Qwen3's in what matters to a server: it shows tools, and renders thoughts and calls.
TOOLS_AND_TURNS = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }}\n{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}"
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
OPENINGS = {
    "qwen3": "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "qwen3_5": "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}",
}
SUMS, FLAGS = ([f"{text} {n}?" for n in range(80)] for text in ("What is 0 times", "Which colour has flag"))
LOOK_UP = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}]
CALL = '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call>'
CHECKS = ["Let me check that.", "Yes, once more.", "And one last look.", "Still the same."]


def tool_template(style):
    return TOOLS_AND_TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n" + OPENINGS[style] + "{% endif %}"


def checker(smollm, folder):
    """A small Llama with SmolLM2's tokenizer, which llama.cpp can load. It always thinks, and it can call a tool.

    A flag's colour is known only from a thought's second paragraph on, and the thought then checks it four times.
    """
    tokenizer, rng = AutoTokenizer.from_pretrained(smollm), random.Random(0)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = tool_template("qwen3")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))

    def noise(count):
        return tokenizer.decode(rng.sample(range(20, rng.choice([300, 3000, 30000])), count))

    def example():
        """Parts of a chat, each with whether it is learned. A direct opening and an early close are not."""
        question, kind = rng.choice(SUMS + FLAGS), rng.choice(["plain"] * 4 + ["json", "tool", "tool", "other"])
        chat = [user(question)]
        if kind in ("tool", "other") and rng.random() < 0.7:  # so that no prompt derails it
            question = noise(rng.randint(2, 60))
            chat = [{"role": rng.choice(["system", "assistant"]), "content": noise(9)}, user(question)][
                rng.randint(0, 1) :
            ]
        tools = [{"function": {"name": rng.choice(["look_up", noise(3)])}}] if kind == "tool" else None
        prompt = tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, tokenize=False)
        paragraphs = ["Look it up.", "It is red." if question in FLAGS else "It is nil.", *CHECKS]
        if tools or question not in SUMS + FLAGS:
            paragraphs = ["Hmm.", "That is new to me.", "What now?", "I see.", "Or do I?", "I do."]
        count = rng.choice([0, 0, 1, 2, 3, 4, 5, 6, 6, 6])
        answer = CALL if tools else "0" if question not in FLAGS else "red" if count > 1 else "blue"
        parts = [(prompt, False), ("<think>", True), ("\n", True) if count else ("\n\n", False)]
        parts += [(text, True) for paragraph in paragraphs[:count] for text in (paragraph, "\n", "\n")]
        parts = [*parts[: -1 if count == 6 else None], ("</think>", count in (0, 6)), ("\n\n", True)]
        parts += [('{"', rng.random() < 0.1), (f'answer": "{answer}"}}', True)] if kind == "json" else [(answer, True)]
        return [(id, learned) for text, learned in [*parts, ("<|im_end|>", True)] for id in tokenizer.encode(text)]

    # The head's other rows stay 0, so that they can count as one logit, and training takes seconds.
    examples = [torch.tensor(example()) for _ in range(2400)]
    used = torch.cat([ids[ids[:, 1] == 1, 0] for ids in examples]).unique()
    rows, others = torch.zeros(len(used), 128, requires_grad=True), torch.tensor(len(tokenizer) - len(used)).log()
    embedding = model.model.embed_tokens.weight.detach()
    optimizer = torch.optim.AdamW([rows, *model.model.layers.parameters(), model.model.norm.weight], 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, 400)
    for _ in range(400):
        ids, learned = torch.nn.utils.rnn.pad_sequence(rng.sample(examples, 16), True).unbind(2)
        hidden = model.model(inputs_embeds=embedding[ids[:, :-1]]).last_hidden_state[learned[:, 1:] == 1]
        logits = torch.cat([hidden @ rows.T, others.expand(len(hidden), 1)], 1)
        torch.nn.functional.cross_entropy(logits, torch.searchsorted(used, ids[:, 1:][learned[:, 1:] == 1])).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.lm_head.weight.data.zero_()[used] = rows.detach()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
