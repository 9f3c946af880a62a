"""model.py and checkpoint.py against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import assistant, edit_json, hf_model, hf_tokenizer, logits, prompts_of, save, save_random, user, whole
from model import LanguageModel
from ops.layers import Embedding
from runtime.log import UserError
from runtime.settings import Sampling
from sample import Sampler, sample
from training import sharding
from weights import checkpoint
from weights.architecture import model_config, version_4
from weights.hybrid import with_switch

IDS = [7 * i % 250 + 4 for i in range(90)]
LONG = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3 tied": {"tie_word_embeddings": True},
    "qwen3 sharded": {"shard": "20KB", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3 yarn": {"rope_parameters": LONG | {"rope_type": "yarn"}},
    "qwen3 yarn tuned": {"rope_parameters": LONG | {"rope_type": "yarn", "beta_fast": 4.0, "attention_factor": 1.5}},
    "qwen3 yarn with odd keys": {
        "rope_parameters": LONG | {"rope_type": "yarn", "attn_factor": 0.8, "truncate": False}
    },
    "qwen3 yarn with mscale": {"rope_parameters": LONG | {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5}},
    "qwen2": {"family": "qwen2"},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 5},
    "smollm3 with listed layers": {"family": "smollm3", "no_rope_layers": [0, 1], "tie_word_embeddings": False},
    "llama with biases": {"family": "llama", "attention_bias": True, "mlp_bias": True, "attention_dropout": 0.1},
    "llama linear": {"family": "llama", "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "llama dynamic": {
        "family": "llama",
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0},
    },
    "llama": {"family": "llama", "num_key_value_heads": 4},
    "llama3 tied": {"family": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3},
}


def greedy_replies_match(source, theirs, text):
    [prompt] = prompts_of([{"prompt": text}], source, "auto")
    settings = Sampling(temperature=0, max_new_tokens=24)
    [ours] = sample(Sampler(source), [prompt], settings)
    spare = list(range(source.chat.vocab_size, source.config.vocab_size)) or None
    expected = theirs.generate(torch.tensor([prompt.ids]), do_sample=False, max_new_tokens=24, suppress_tokens=spare)
    assert ours.example.ids.tolist() == expected[0].tolist()
    return ours.row


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_text_match_transformers_and_survive_a_save(name, tmp_path):
    theirs = save_random(tmp_path / "base", **MODELS[name])
    expected = theirs(torch.tensor([IDS])).logits[0]
    source = checkpoint.read(str(tmp_path / "base"))
    torch.testing.assert_close(logits(whole(source), IDS), expected, atol=2e-4, rtol=0)
    greedy_replies_match(source, theirs, "Hello there")

    save(sharding.load(source), source, tmp_path / "saved")
    assert "rope_parameters" not in json.loads((tmp_path / "saved/config.json").read_text())
    torch.testing.assert_close(hf_model(tmp_path / "saved")(torch.tensor([IDS])).logits[0], expected)
    assert checkpoint.read(str(tmp_path / "saved")).config == source.config


def test_real_smollm2_matches_transformers_before_and_after_it_gains_a_switch(smollm, tmp_path):
    from transformers import AutoTokenizer

    source, theirs = checkpoint.read("HuggingFaceTB/SmolLM2-135M-Instruct"), hf_model(smollm)
    question = "What is the capital of France?"
    ids, _ = source.chat.prompt([user(question)])
    template = AutoTokenizer.from_pretrained(smollm).apply_chat_template
    assert ids == template([user(question)], add_generation_prompt=True)["input_ids"]
    expected = theirs(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits(whole(source), ids), expected, atol=1e-3, rtol=0)
    row = greedy_replies_match(source, theirs, question)
    assert "Paris" in row["response"]
    assert (row["mode"], row["p_think"]) == ("direct", None)

    hybrid = with_switch(source)
    save(sharding.load(hybrid), hybrid, tmp_path / "saved")
    torch.testing.assert_close(hf_model(tmp_path / "saved")(torch.tensor([ids])).logits[0, :, :49152], expected)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("<think></think>") == [49152, 49153]


def test_packed_sequences_do_not_see_each_other(hybrid):
    model = whole(hybrid)
    a, other_a, b = IDS[:10], IDS[10:20], IDS[20:27]
    assert torch.equal(logits(model, a, b)[10:], logits(model, other_a, b)[10:])
    torch.testing.assert_close(logits(model, a, b)[10:], logits(model, b))


@pytest.mark.parametrize(("name", "count"), [("0.6B", 596_049_920), ("4B", 4_022_468_096), ("8B", 8_190_735_360)])
def test_published_qwen3_configs_give_the_published_sizes(name, count, public_data):
    settings = checkpoint.read_json(public_data / f"qwen3/Qwen3-{name}/config.json")
    with torch.device("meta"):
        model = LanguageModel(model_config(version_4(settings)))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_both_config_styles_give_the_same_rope():
    old = {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    new = {"rope_parameters": {"rope_theta": 1e6, "rope_type": "yarn", "factor": 4.0}}
    expected = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    assert version_4(old) == version_4(new) == expected


@pytest.fixture
def folder(hybrid_folder, tmp_path):
    return shutil.copytree(hybrid_folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"attention_bias": True}, "has no tensor .*bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "partial_rotary_factor": 0.5}}, "partial"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use: model.layers.1"),
        ({"intermediate_size": 64}, "has shape"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(change, cause, folder):
    edit_json(folder / "config.json", **change)
    with pytest.raises(UserError, match=cause):
        whole(checkpoint.read(str(folder)))


@pytest.mark.parametrize("head", ["the same", "another", "alone", "beside an old index"])
def test_a_tied_model_that_stores_a_head_loads_as_in_transformers(head, folder):
    weights = load_file(folder / "model.safetensors")
    if head == "the same":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    elif head == "alone":
        del weights["model.embed_tokens.weight"]
    elif head == "beside an old index":
        (folder / checkpoint.INDEX).write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    ours = logits(whole(checkpoint.read(str(folder))), IDS)
    torch.testing.assert_close(ours, hf_model(folder)(torch.tensor([IDS])).logits[0], atol=2e-4, rtol=0)


def test_an_adapter_is_called_by_its_name(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="a LoRA adapter"):
        checkpoint.read(str(tmp_path))


def test_a_template_that_marks_generated_text_renders_as_in_transformers(folder):
    marked = "{% for m in messages %}\n  {%- generation %}\n[{{ m.content }}]\n{% endgeneration -%}\n {% endfor %}"
    (folder / "chat_template.jinja").write_text(marked)
    messages = [user("Q"), assistant("A")]
    assert (
        checkpoint.read(str(folder)).chat.render(messages)
        == hf_tokenizer(folder).apply_chat_template(messages)["input_ids"]
    )


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        checkpoint.read(str(folder))


def test_a_common_tokens_gradient_is_summed_whole_in_bf16():
    embedding = Embedding(4, 8, dtype=torch.bfloat16)
    embedding(torch.zeros(2048, dtype=torch.long)).sum().backward()
    assert embedding.weight.grad[0, 0] == 2048
