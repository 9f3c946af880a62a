"""Whole runs of the toy: each way to train must end thinking where that pays, as plain transformers sees it."""

import pytest

import dpo_tr
import grpo
import prepare
import sft
import stand_ins
import switch
from helpers import command, read_rows, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    command(prepare, preset="tiny", out=folder / "data")
    command(sft, preset="tiny", data=folder / "data/sft.jsonl", out=folder / "sft")
    return folder


@pytest.fixture(scope="module")
def model(request, toy):
    if request.param == "toy":
        return toy / "sft/model"
    folder = toy / request.param
    if not folder.exists():
        qwen3 = request.param == "qwen3" and stand_ins.qwen3_template(request.getfixturevalue("public_data"))
        stand_ins.make(toy, qwen3 or stand_ins.R1, folder, steps=400)
        assert stand_ins.behaviour(folder, read_rows(toy / "data/test.jsonl"))["all"]["thinks"] > 0.995
    return folder


def train(module, model, toy, out, **flags):
    command(module, preset="tiny", model=model, data=toy / "data/prompts.jsonl", out=out, **flags)
    return stand_ins.behaviour(out / "model", read_rows(toy / "data/test.jsonl"))


@pytest.mark.parametrize(
    ("model", "module", "flags"),
    [
        ("toy", dpo_tr, {}),
        ("toy", dpo_tr, {"lora": 8}),
        ("toy", grpo, {"balanced": True}),
        ("qwen3", dpo_tr, {}),
        ("r1", dpo_tr, {}),
    ],
    indirect=["model"],
)
def test_training_ends_thinking_on_hard_prompts_and_not_on_easy_ones(model, module, flags, toy, tmp_path):
    found = train(module, model, toy, tmp_path, **flags)
    assert found["easy"]["thinks"] <= 0.1 and found["hard"]["thinks"] >= 0.85 and found["all"]["right"] >= 0.9, found


@pytest.mark.parametrize("model", ["toy", "qwen3", "r1"], indirect=True)
def test_the_switch_keeps_most_of_thinkings_gain_from_200_prompts(model, toy, tmp_path):
    found, test = train(switch, model, toy, tmp_path), read_rows(toy / "data/test.jsonl")
    direct = "</think>\n\n" if model.name == "r1" else "<think>\n\n</think>\n\n"
    never = stand_ins.behaviour(model, test, direct)["all"]["right"]
    always = 1.0  # no less than what thinking scores
    assert found["easy"]["thinks"] <= 0.1 and found["all"]["right"] - never >= 0.9 * (always - never), found


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "glm4_moe"])
def test_a_family_that_only_transformers_runs_gets_a_switch_from_its_server(family, toy, server, tmp_path):
    model = stand_ins.foreign(toy, family, tmp_path / family, steps=1500)
    server.respond = stand_ins.completions(model)
    found = train(switch, model, toy, tmp_path / "out", url=server.url)
    assert found["easy"]["thinks"] <= 0.1 and found["hard"]["thinks"] >= 0.85, found


def test_agreement_routes_as_well_as_gold_answers_do(toy, tmp_path):
    rows = [{"prompt": row["prompt"]} for row in read_rows(toy / "data/prompts.jsonl")]
    exact = train(switch, toy / "sft", toy, tmp_path / "exact")
    command(
        switch,
        preset="tiny",
        model=toy / "sft",
        data=write_rows(tmp_path / "in.jsonl", rows),
        reward="agree",
        out=tmp_path / "agree",
    )
    agree = stand_ins.behaviour(tmp_path / "agree/model", read_rows(toy / "data/test.jsonl"))
    assert agree["all"] == pytest.approx(exact["all"], abs=0.03), (agree, exact)
