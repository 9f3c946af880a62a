"""Two ranks over gloo do what one process does."""

import pytest
import torch
from safetensors.torch import load_file

from forking import forked
from helpers import hf_model, read_rows, save_hybrid
from rank_worker import work
from runtime.flags import flags_of


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    model = save_hybrid(folder, tie_word_embeddings=True, vocab_size=289)  # odd, so the shards differ in size
    result = forked("tests/core/rank_worker.py", model, folder / "two", "fp32", ranks=2)
    assert result.returncode == 0, result.stderr
    return work(model, folder / "one", "fp32"), torch.load(folder / "two/results.pt"), folder


@pytest.mark.parametrize("case", ["sft", "dpo", "uneven", "idle", "grad_norm"])
def test_two_ranks_give_one_ranks_loss_and_gradients(case, runs):
    one, two, _ = runs
    torch.testing.assert_close(two[case], one[case], atol=1e-5, rtol=1e-4)


def test_two_ranks_in_bf16_follow_one_in_fp32_and_keep_fp32_weights(runs, tmp_path):
    one, _, folder = runs
    result = forked("tests/core/rank_worker.py", folder / "model", tmp_path, "bf16", ranks=2)
    assert result.returncode == 0, result.stderr
    two = torch.load(tmp_path / "results.pt")
    for case in ("sft", "dpo", "uneven", "idle"):
        ours, expected = (torch.cat([gradient.flatten() for gradient in run[case][1].values()]) for run in (two, one))
        assert two[case][0] == pytest.approx(one[case][0], abs=0.03) and ours.dtype == torch.float32
        assert 1e-4 < (ours - expected).norm() / expected.norm() < 0.1
    assert {weight.dtype for weight in load_file(tmp_path / "model/model.safetensors").values()} == {torch.float32}


def test_each_rank_holds_half_of_the_weights(runs):
    one, two, _ = runs
    assert (one["local_rows"], two["local_rows"]) == (289, 145)


def test_a_round_with_no_pairs_makes_no_update(trained, tmp_path):
    flags = {"preset": "tiny", "model": trained / "sft", "data": trained / "data/prompts.jsonl", "out": tmp_path}
    result = forked("dpo_tr.py", *flags_of(flags | {"rounds": 1, "max_new_tokens": 1, "alpha": 0}), ranks=2)
    assert result.returncode == 0, result.stderr
    assert read_rows(tmp_path / "metrics.jsonl")[0]["updates"] == 0


def test_ranks_draw_different_replies_and_the_same_ones_as_one_process(runs):
    one, two, _ = runs
    assert two["replies"] == one["replies"]
    assert len(set(map(tuple, two["replies"]))) == 8


def test_a_rank_that_only_thinks_and_one_that_never_does_give_a_rate_of_a_half(runs):
    assert runs[1]["think_rate"] == 0.5


def test_a_tied_model_is_still_tied_after_sharding_a_step_and_a_save(runs):
    _, two, folder = runs
    saved, before = hf_model(folder / "two/model"), hf_model(folder / "model")
    assert "lm_head.weight" not in load_file(folder / "two/model/model.safetensors")
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
    assert not torch.equal(saved.lm_head.weight, before.lm_head.weight)
    torch.testing.assert_close(saved(torch.arange(4, 20)[None]).logits[0], two["logits"], atol=2e-4, rtol=0)


def test_the_two_commands_run_on_two_ranks_in_an_empty_folder(tmp_path):
    result = forked("sft.py", "--max-steps=60", ranks=2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "tiny preset" in result.stdout.splitlines()[0]
    result = forked("dpo_tr.py", "--alpha", "1.3", "--rounds=2", ranks=2, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    metrics = read_rows(tmp_path / "runs/tiny/sgt-alpha1.3/metrics.jsonl")
    assert [row["round"] for row in metrics] == [1, 2] and metrics[0]["updates"] > 0
    assert hf_model(tmp_path / "runs/tiny/sgt-alpha1.3/model").config.num_hidden_layers == 3
