"""Public sources and users' chats to our files: what is kept, what is dropped, and the teacher."""

import csv
import gzip
import json
import shutil
from collections import Counter

import pytest

import prepare
from data import teacher
from forking import forked
from helpers import assistant, command, completion, edit_json, interrupt, read_rows, user, write_parquet, write_rows
from runtime.flags import flags_of
from runtime.log import UserError
from text import rows as reader
from text.chats import demonstration
from text.prompts import Sequence

PAPER = ["openthoughts3", "r1-distill", "ultrafeedback", "aime24"]


def pairs(folder):
    """Each pair's prompt, thought, thinking answer and direct answer."""
    rows = list(reader.read_rows(folder / "sft.jsonl", demonstration))
    assert read_rows(folder / "direct.jsonl") == read_rows(folder / "sft.jsonl")[1::2]
    assert all(a.messages == b.messages and not b.thought for a, b in zip(rows[::2], rows[1::2], strict=True))
    return [
        (a.messages[-1]["content"], a.thought, a.answer, b.answer) for a, b in zip(rows[::2], rows[1::2], strict=True)
    ]


@pytest.mark.layouts
def test_the_papers_sources_are_filtered_split_and_accounted_for(hub, tmp_path, capsys):
    command(prepare, source=PAPER, out=tmp_path)
    kept = pairs(tmp_path)
    assert Counter(pair[1:] for pair in kept) == {
        ("first", "1", "1"): 12,
        ("second", "2", "2"): 12,
        ("R1 thinks", "R1 answers", "R1 answers"): 8,
    }
    prompts, test = read_rows(tmp_path / "prompts.jsonl"), read_rows(tmp_path / "test.jsonl")
    assert (len(prompts), len(test)) == (18, 2)
    assert {row["prompt"]: row["domain"] for row in prompts + test} == {
        f"Write poem {n}": "flan" if n < 10 else "sharegpt" for n in range(20)
    }
    assert read_rows(tmp_path / "benchmarks/aime24.jsonl")[0]["answer"] == "2"
    printed = capsys.readouterr().out
    for line in [
        "openthoughts3: 24 kept",
        "openthoughts3: 12 dropped, no </think>",
        "openthoughts3: 1 dropped, a benchmark's prompt",
        "openthoughts3: 1 dropped, a prompt of",
        "r1-distill: 1 dropped, skipped source AI-MO/NuminaMath-CoT cn_k12",
        "ultrafeedback: 1 dropped, a repeat",
    ]:
        assert line in printed


@pytest.mark.parametrize(
    ("flags", "count"), [({"max_per_prompt": 1}, 20), ({"stem": False}, 8), ({"skip_sources": ""}, 34)]
)
@pytest.mark.layouts
def test_filters_change_the_sft_set_and_leave_the_test_set(flags, count, hub, tmp_path):
    command(prepare, source=PAPER, out=tmp_path / "all")
    command(prepare, source=PAPER, out=tmp_path / "some", **flags)
    assert len(pairs(tmp_path / "some")) == count
    assert read_rows(tmp_path / "some/test.jsonl") == read_rows(tmp_path / "all/test.jsonl")


def chats(count, reply="<think>R</think>A"):
    return [{"messages": [user(f"Q{n}"), assistant(reply)], "answer": n} for n in range(count)]


@pytest.mark.layouts
def test_a_users_chats_give_the_same_files_in_either_form_and_no_prompt_is_in_two(tmp_path):
    shared = [
        {
            "conversations": [{"from": "Human", "value": f"Q{n}"}, {"from": "GPT", "value": "<think>R</think>A"}],
            "answer": n,
        }
        for n in range(20)
    ]
    taken = write_rows(tmp_path / "taken.jsonl", [{"prompt": " q7"}])
    sources = {
        "a": write_rows(tmp_path / "a.jsonl", chats(20) * 2),
        "b": write_parquet(tmp_path / "b/b.parquet", shared * 2).parent,
    }
    for name, path in sources.items():
        command(prepare, source="chats", path=path, exclude=taken, out=tmp_path / f"out-{name}")
    files = [{file.name: file.read_bytes() for file in (tmp_path / f"out-{name}").glob("[!.]*")} for name in sources]
    assert files[0] == files[1]
    held = [row for name in ("prompts", "test") for row in read_rows(tmp_path / f"out-a/{name}.jsonl")]
    assert len(held) == 4 and all(row["prompt"] == f"Q{row['answer']}" for row in held)
    everywhere = [*{pair[0] for pair in pairs(tmp_path / "out-a")}, *(row["prompt"] for row in held)]
    assert sorted(everywhere) == sorted(f"Q{n}" for n in range(20) if n != 7)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (chats(9, "A"), "no thought, and no --teacher"),
        ([*chats(9), {"text": "Q"}], "line 10: needs text as 'prompt', or a list as 'messages'. Found text"),
    ],
)
@pytest.mark.layouts
def test_unusable_chats_are_refused_with_the_cause(rows, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        command(prepare, source="chats", path=write_rows(tmp_path / "a.jsonl", rows), out=tmp_path / "out")
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.layouts
def test_a_test_prompt_is_not_trained_on_as_one_turn_of_a_longer_chat(hub, tmp_path):
    rows = [{"messages": [user(f"Write poem {n}"), assistant("A"), *chats(1)[0]["messages"]]} for n in range(20)]
    command(prepare, source=["ultrafeedback", "chats"], path=f"chats={write_rows(tmp_path / 'a', rows)}", out=tmp_path)
    trained = {row["messages"][0]["content"] for row in read_rows(tmp_path / "sft.jsonl")}
    assert len(trained) == 18 and not trained & {row["prompt"] for row in read_rows(tmp_path / "test.jsonl")}


def test_a_folder_gives_only_the_split_that_was_asked_for(tmp_path):
    for split in ("train", "test"):
        write_parquet(tmp_path / f"copy/{split}-00000.parquet", [{"question": split, "answer": "steps\n#### 1"}])
    command(prepare, source="gsm8k-test", path=tmp_path / "copy", out=tmp_path)
    assert [row["question"] for row in read_rows(tmp_path / "test.jsonl")] == ["test"]


def teach(request):
    prompt = request["messages"][-1]["content"]
    if request["chat_template_kwargs"]["enable_thinking"]:
        return completion(f"long {prompt}", reasoning="T")
    return completion(f"short {prompt}")


@pytest.mark.layouts
def test_a_server_writes_only_what_is_missing_and_a_bad_reply_takes_its_partner(hub, server, tmp_path, capsys):
    faults = {
        "00%7": completion("cut", "length"),
        "01%7": completion(None),
        "02%7": 400,
        "03%7": completion("<think>a</think>b"),
    }
    server.respond = lambda request: faults.get(request["messages"][0]["content"]) or teach(request)
    command(prepare, source=PAPER, teacher="t", url=server.url, out=tmp_path)
    kept = pairs(tmp_path)
    assert len(server.requests) == 1 + 24 + 2 * 8 and len(kept) == 32 - 2 * 4
    assert ("10%7", "first", "1", "short 10%7") in kept
    assert ("123010%5", "T", "long 123010%5", "short 123010%5") in kept
    printed = capsys.readouterr().out
    assert all(f"2 dropped, the teacher's reply: {why}" in printed for why in ("cut off", "empty", "refused", "stray"))


@pytest.mark.parametrize("status", [400, 429, 500, completion(None)])
def test_a_server_that_keeps_failing_stops_the_command_and_a_rerun_asks_for_the_rest(status, server, tmp_path):
    rows = [{"messages": [user(f"Q{n}")]} for n in range(10)] + chats(10, "own")
    flags = {"source": "chats", "path": write_rows(tmp_path / "a.jsonl", rows), "teacher": "t", "url": server.url}

    def respond(request):
        works = request["chat_template_kwargs"]["enable_thinking"] or request["messages"] == [user("Say yes.")]
        return teach(request) if works else status

    server.respond = respond
    with pytest.raises(UserError, match="8 requests to the teacher failed"):
        command(prepare, **flags, out=tmp_path / "out")
    assert [file.name for file in (tmp_path / "out").glob("[!.]*")] == ["teacher.sqlite"]
    server.respond, server.requests = teach, []
    command(prepare, **flags, out=tmp_path / "out")
    assert len(server.requests) == 1 + 8
    assert Counter(pair[3].split()[0] for pair in pairs(tmp_path / "out")) == {"short": 8, "own": 8}


def test_our_sampler_teaches_on_two_ranks_and_goes_on_where_it_stopped(trained, tmp_path, monkeypatch):
    rows = [{"messages": [user(f"{n // 4}{n % 4}%7")]} for n in range(16)]
    flags = {"source": "chats", "path": write_rows(tmp_path / "a.jsonl", rows), "teacher": trained / "sft"}
    flags |= {"max_new_tokens": 24, "dtype": "fp32"}
    result = forked("prepare.py", *flags_of(flags | {"teacher_batch": 2, "out": tmp_path / "two"}), ranks=2)
    assert result.returncode == 0, result.stderr

    real, calls = teacher.sample, []

    def fails_once(*args):
        calls.append(len(args[1]))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(teacher, "sample", fails_once)
    with pytest.raises(KeyboardInterrupt):
        command(prepare, **flags, teacher_batch=4, out=tmp_path / "one")
    command(prepare, **flags, teacher_batch=4, out=tmp_path / "one")
    assert sum(calls) == 2 * 12 + 4  # only the batch that was cut short is made twice
    assert pairs(tmp_path / "one") == pairs(tmp_path / "two") and len(pairs(tmp_path / "one")) >= 8


def test_domains_are_model_labelled_from_the_users_list(hub, server, tmp_path):
    server.respond = lambda request: completion(
        "**poetry**." if "poem 1" in request["messages"][0]["content"] else "Dunno"
    )
    command(prepare, source="ultrafeedback", teacher="t", url=server.url, domains=["Poetry", "Law"], out=tmp_path)
    rows = read_rows(tmp_path / "prompts.jsonl") + read_rows(tmp_path / "test.jsonl")
    assert Counter((row["domain"], row["domain_labelled_by"]) for row in rows) == {
        ("Poetry", "t"): 11,
        ("other", "t"): 9,
    }


@pytest.mark.layouts
def test_gpqas_options_are_shuffled_by_the_seed_and_the_gold_letter_follows(tmp_path):
    with open(tmp_path / "gpqa.csv", "w", encoding="utf-8-sig", newline="") as file:
        header = ["Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"]
        csv.writer(file).writerows([header, *([f"Two\nlines, {n}", "right\n", "1", "2", "3"] for n in range(40))])
    letters = []
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        command(prepare, source="gpqa", path=tmp_path / "gpqa.csv", seed=seed, out=tmp_path / name)
        rows = read_rows(tmp_path / name / "test.jsonl")
        assert all(f"\n{row['answer']}) right\n" in row["prompt"] for row in rows)
        letters.append([row["answer"] for row in rows])
    assert letters[0] == letters[1] != letters[2] and set(letters[0]) == set("ABCD")


def test_each_benchmark_gets_what_its_grader_needs(hub, tmp_path):
    math500 = write_rows(tmp_path / "m.jsonl", [{"problem": "P", "answer": r"\pi", "subject": "Geometry", "level": 2}])
    gsm8k = write_rows(tmp_path / "g.jsonl", [{"question": "P", "answer": "steps\n#### 1,000"}])
    names = ["arena-hard", "arena-creative", "olympiadbench", "livecodebench", "math500", "gsm8k-test"]
    command(prepare, source=names, path=[f"math500={math500}", f"gsm8k-test={gsm8k}"], out=tmp_path / "out")
    [hard], [creative], [olympiad], [code], *others = (read_rows(tmp_path / f"out/benchmarks/{n}.jsonl") for n in names)
    assert (hard["baseline"], creative["baseline"]) == ("o3-mini-2025-01-31 says", "gemini-2.0-flash-001 says")
    assert [row["answer"] for [row] in [[olympiad], *others]] == ["69, 84", r"\pi", "1000"]
    assert code["function"] == "double" and "def double" in code["prompt"] and code["tests"][0]["output"] == "4"


@pytest.mark.layouts
def test_word_problems_have_right_steps_and_one_split_for_every_seed(public_data, tmp_path):
    for seed in 0, 1:
        paths = {"path": public_data / "mawps", "test_path": public_data / "svamp_500.json"}
        command(prepare, source="words", **paths, seed=seed, out=tmp_path / str(seed))
    names = "prompts", "validation", "test"
    assert all(read_rows(tmp_path / f"0/{name}.jsonl") == read_rows(tmp_path / f"1/{name}.jsonl") for name in names)
    chats = [row["messages"] for row in read_rows(tmp_path / "0/sft.jsonl")]
    prompts = [row["prompt"] for name in names for row in read_rows(tmp_path / f"0/{name}.jsonl")]
    prompts += {question["content"] for question, _ in chats}
    assert len(prompts) == len(set(prompts)) > 1700 and not any("number0" in prompt for prompt in prompts)
    assert {row["domain"] for row in read_rows(tmp_path / "0/test.jsonl")} == {"mawps", "svamp"}
    for _, answer in (chat for chat in chats if chat[1].get("reasoning_content")):
        steps = [line.split(" = ") for line in answer["reasoning_content"].splitlines()]
        assert all(eval(left) == int(right) for left, right in steps) and steps[-1][1] == answer["content"]


@pytest.mark.layouts
def test_requests_join_the_word_problems_in_equal_shares_and_a_thought_only_quotes_its_request(public_data, tmp_path):
    clinc = public_data / "clinc150/data_small.json.gz"
    for seed in 0, 1:
        paths = [f"mawps={public_data / 'mawps'}", f"clinc150={clinc.parent if seed else clinc}"]
        command(prepare, source="mixed", path=paths, seed=seed, out=tmp_path / str(seed))
    files = [read_rows(tmp_path / f"0/{name}.jsonl") for name in ("prompts", "validation", "test")]
    assert files == [read_rows(tmp_path / f"1/{name}.jsonl") for name in ("prompts", "validation", "test")]
    assert all(sum(row["domain"] == "intents" for row in rows) == len(rows) / 2 for rows in files)
    official = {tuple(pair) for pair in json.loads(gzip.decompress(clinc.read_bytes()))["test"]}
    tested = [row for row in files[2] if row["domain"] == "intents"]
    assert {(row["prompt"].partition(": ")[2], row["answer"].replace(" ", "_")) for row in tested} <= official
    chats = [row["messages"] for row in read_rows(tmp_path / "0/sft.jsonl")[::2] if row["domain"] == "intents"]
    assert not {question["content"] for question, _ in chats} & {row["prompt"] for rows in files for row in rows}
    for question, answer in chats:
        listed = answer["reasoning_content"].removeprefix("The longest words are ")[:-1].split(", ")
        assert all(word in question["content"] for word in listed)


def test_another_teacher_under_the_same_name_is_asked_again(server, trained, tmp_path, monkeypatch):
    rows = [{"prompt": f"{n // 4}{n % 4}%7", "response": "own"} for n in range(10)]  # which the toy can answer
    flags = {"source": "chats", "path": write_rows(tmp_path / "a.jsonl", rows), "max_new_tokens": 16}
    flags |= {"cache": tmp_path / "cache.sqlite"}
    server.respond, asked = teach, []
    for n, url in enumerate([server.url, server.url + "/", server.url]):
        command(prepare, **flags, teacher="t", url=url, out=tmp_path / f"{n}")
        asked.append(len(server.requests))
    assert asked == [9, 18, 19]  # each with a trial request

    model, replies = (
        shutil.copytree(trained / "sft/model", tmp_path / "model"),
        interrupt(monkeypatch, Sequence, "fields", None),
    )
    for n, eps in enumerate([1e-6, 1e-6, 2e-6]):
        edit_json(model / "config.json", rms_norm_eps=eps)
        command(prepare, **flags, teacher=model, out=tmp_path / f"local{n}")
    assert len(replies) == 2 * 8
