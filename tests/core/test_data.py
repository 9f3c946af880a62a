"""Reading rows, packing, and the problem sources."""

import gzip
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import prepare
import sample
from graders import gradable
from helpers import assistant, command, read_rows, user, write_rows
from ops.packing import pack
from runtime.log import UserError
from text import chats
from text import rows as reader

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\u2028\u0085\r\n\ufeff"), max_size=8)


@given(
    rows=st.lists(st.dictionaries(texts, texts | st.integers(), max_size=3), min_size=1, max_size=4),
    start=st.sampled_from(["", "\ufeff", "\n", "\ufeff\r\n"]),
    between=st.sampled_from(["\n", "\r\n", "\n\n", " \r\n\t\r\n"]),
    end=st.sampled_from(["", "\n", "\r\n\r\n"]),
    name=st.sampled_from(["a.jsonl", "a.jsonl.gz", "A.JSONL.GZ"]),
)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path_factory, rows, start, between, end, name):
    path = tmp_path_factory.getbasetemp() / name
    content = (start + between.join(json.dumps(row, ensure_ascii=False) for row in rows) + end).encode()
    path.write_bytes(content if name == "a.jsonl" else gzip.compress(content))
    assert list(reader.read_rows(path, dict)) == rows
    reader.write_rows(path, rows)
    assert list(reader.read_rows(path, dict)) == rows


@given(
    rows=st.lists(st.dictionaries(texts, texts | st.integers(), max_size=3), min_size=1, max_size=4),
    indent=st.sampled_from([None, 2]),
    start=st.sampled_from(["", "\ufeff", "\r\n "]),
)
@pytest.mark.layouts
def test_a_json_array_gives_the_same_rows(tmp_path_factory, rows, indent, start):
    path = tmp_path_factory.getbasetemp() / "a.json"
    path.write_bytes((start + json.dumps(rows, indent=indent, ensure_ascii=False).replace("\n", "\r\n")).encode())
    assert list(reader.read_rows(path, dict)) == rows


@pytest.mark.layouts
def test_content_may_be_a_list_of_text_parts():
    parts = [{"type": "text", "text": "What is "}, {"type": "text", "text": "1+1?"}]
    assert chats.conversation({"messages": [{"role": "User", "content": parts}]}) == [user("What is \n1+1?")]
    with pytest.raises(UserError, match="not text"):
        chats.conversation({"messages": [user([*parts, {"type": "image_url", "image_url": {"url": "a.png"}}])]})


def test_a_line_or_a_prompt_past_its_limit_is_named_before_it_is_parsed_or_tokenized(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a" * 2_000_000}, {"prompt": "a" * 2_000_001}])
    with pytest.raises(UserError, match="line 2: 2,000,001 characters"):
        list(reader.read_rows(path, chats.prompt_row))
    monkeypatch.setattr(reader, "MAX_LINE", 1 << 20)
    with pytest.raises(UserError, match=r"line 1: .* at most 1 MiB"):
        list(reader.read_rows(path, dict))


def test_a_prompt_that_fills_the_context_is_named_by_its_line(hybrid_folder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n\n' + json.dumps({"prompt": "a" * 256}))
    with pytest.raises(UserError, match=r"a.jsonl, line 3: a prompt of \d+ tokens .* context of 256"):
        command(sample, model=hybrid_folder, data=tmp_path / "a.jsonl", out=tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "one JSON object"),
        (b"[1]", "not a list"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (rb'{"prompt": "\ud83d"}', "UTF-8"),
        (b'{"text": "a"}', "'prompt'.* Found text"),
        (b'{"prompt": "a"}', "gold 'answer'"),
        (b'{"prompt": "a", "answer": NaN}', "gold 'answer'"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "robot"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "must be the user's"),
        (b'{"prompt": "b", "messages": [{"role": "user", "content": "a"}]}', "disagree"),
    ],
)
@pytest.mark.layouts
def test_a_bad_row_is_named_by_file_line_and_cause(line, cause, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "a", "answer": 0}\n\n' + line)
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{cause}"):
        list(reader.read_rows(tmp_path / "a.jsonl", lambda row: gradable("exact", row)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(gzip.compress(b"\n", mtime=0), "no rows"), (gzip.compress(b"{}\n", mtime=0)[:-9], "damaged")],
)
def test_an_empty_or_damaged_file_is_refused(content, cause, tmp_path):
    (tmp_path / "a.gz").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(reader.read_rows(tmp_path / "a.gz", dict))


@pytest.mark.parametrize(
    ("last", "cause"),
    [(assistant("<think>open"), "no </think>"), (assistant(" ", "R"), "empty"), (user("Q"), "must end")],
)
@pytest.mark.layouts
def test_an_sft_row_needs_a_whole_reply(last, cause):
    with pytest.raises(UserError, match=cause):
        chats.demonstration({"messages": [user("Q"), last]})


@pytest.mark.layouts
def test_roles_may_have_any_case_and_a_tag_inside_an_answer_is_text():
    row = {"messages": [{"role": "USER", "content": "Q"}, {"role": "Assistant", "content": "Close with </think>."}]}
    assert chats.demonstration(row) == chats.Demonstration([user("Q")], "", "Close with </think>.")


@given(lengths=st.lists(st.integers(1, 50), max_size=40), budget=st.integers(1, 120), ranks=st.integers(1, 8))
def test_packing_uses_every_item_once_within_the_budget_and_wastes_few_bins(lengths, budget, ranks):
    bins = pack(lengths, budget, ranks)
    assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
    assert all(len(indices) == 1 or sum(lengths[index] for index in indices) <= budget for indices in bins)
    assert len(bins) % ranks == 0
    assert len(bins) <= 2 * sum(lengths) / budget + ranks
    assert sum(not indices for indices in bins) < ranks


def prepared(folder):
    sft, prompts, test = (read_rows(folder / f"{name}.jsonl") for name in ("sft", "prompts", "test"))
    return [{"prompt": row["messages"][0]["content"], **row} for row in sft], prompts, test


@pytest.mark.parametrize("preset", ["tiny", "smol"])
def test_generated_tasks_are_right_balanced_and_held_out(preset, tmp_path):
    command(prepare, preset=preset, out=tmp_path)
    sft, prompts, test = prepared(tmp_path)

    def solve(prompt):
        return str(int(prompt[:-2]) % int(prompt[-1]) if preset == "tiny" else sum(map(int, prompt.split("+"))))

    assert all(row["answer"] == solve(row["prompt"]) for row in prompts + test)
    for thinking, direct in zip(sft[::2], sft[1::2], strict=True):
        answer = solve(direct["prompt"])
        assert thinking["prompt"] == direct["prompt"] and direct["messages"][1] == assistant(answer)
        assert thinking["messages"][1]["content"] == answer
        assert thinking["messages"][1]["reasoning_content"].endswith(answer)
    assert len(test) >= 200
    for rows in (sft, prompts, test):
        assert Counter(row["domain"] for row in rows) == dict.fromkeys(["easy", "medium", "hard"], len(rows) / 3)
    seen = {row["prompt"] for row in sft + prompts}
    assert {row["domain"] for row in test if row["prompt"] in seen} == {"easy"}  # it has 100 problems at most


GSM8K = [{"question": f"Q{n}", "answer": f"2*{n} = <<2*{n}={2 * n}>>{2 * n}\n#### 1,00{n}"} for n in range(10)]


def test_gsm8k_from_the_hub_keeps_its_steps_as_the_thought_and_its_test_set_apart(tmp_path, monkeypatch):
    import pyarrow.parquet

    (tmp_path / "main").mkdir()
    for split, rows in {"train": GSM8K[:5] + GSM8K[:1], "test": GSM8K[4:7]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"main/{split}-00000-of-00001.parquet")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **options: tmp_path)
    command(prepare, source="gsm8k", out=tmp_path / "out")
    sft, prompts, test = prepared(tmp_path / "out")
    assert [(row["prompt"], row["answer"]) for row in test] == [("Q4", "1004"), ("Q5", "1005"), ("Q6", "1006")]
    assert sorted(row["prompt"] for row in sft[::2] + prompts) == ["Q0", "Q1", "Q2", "Q3"]
    n = int(sft[0]["prompt"][1])
    assert sft[0]["messages"][1] == assistant(rf"The answer is \boxed{{100{n}}}.", f"2*{n} = {2 * n}")


def test_real_gsm8k_is_split_by_prompt(public_data, tmp_path):
    command(prepare, source="gsm8k", path=public_data / "gsm8k_train_2000.jsonl.gz", out=tmp_path)
    sft, prompts, test = prepared(tmp_path)
    assert (len(sft), len(prompts), len(test)) == (1800, 900, 200)
    assert len({row["prompt"] for row in sft + prompts + test}) == 2000
    assert all(row["answer"].lstrip("-").isdigit() for row in prompts + test)


def test_prepare_does_not_replace_other_data(tmp_path):
    write_rows(tmp_path / "test.jsonl", GSM8K)
    with pytest.raises(UserError, match="also an input"):
        command(prepare, source="gsm8k", path=tmp_path / "test.jsonl", out=tmp_path)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["test.jsonl"]
