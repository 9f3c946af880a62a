"""The one reader: every layout and file format gives the same chats, and what it cannot honour it refuses."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dpo_tr
import eval as evaluation
import plot
import prepare
import reward
import sample
import sft
import switch
from graders import default_reward
from helpers import assistant, command, completion, hf_tokenizer, read_rows, user, write_parquet, write_rows
from hub import livecodebench
from runtime.log import UserError
from text import rows as reader
from text.chats import Demonstration, conversation, demonstration, prompt_row
from text.prompts import encode_prompt


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


MARKED = "<|begin_of_thought|>R<|end_of_thought|>\n<|begin_of_solution|>\nA\n<|end_of_solution|>"


def system(text):
    return {"role": "system", "content": text}


def layouts(rules, question, thought, answer):
    """One chat as each of the usual trainers and servers writes it."""
    inline, chat = f"<think>\n{thought}\n</think>\n\n{answer}", [*[system(rules)] * bool(rules), user(question)]
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": answer}]
    yield {"messages": [*chat, assistant(answer) | {"reasoning_content": thought}]}
    yield {"messages": [*chat, assistant(inline) | {"reasoning": thought}]}
    yield {"system": rules, "messages": [user([{"type": "text", "text": question}]), assistant(parts)]}
    yield {"system": rules, "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": inline}]}
    yield {"System": rules, "Instruction": question, "Input": "", "Output": inline}
    yield {"prompt": chat, "completion": [assistant(answer) | {"thinking": thought}]}
    yield {"system": rules, "prompt": question, "completion": inline.removeprefix("<think>")}
    yield {"prompt": chat, "response": answer, "thought": thought, "reward_model": {"ground_truth": "1"}}
    yield {"system_prompt": rules, "question": question, "reasoning": thought, "answer": answer}


def write_csv(path, rows, separator=",", encoding="utf-8-sig"):
    with open(path, "w", encoding=encoding, newline="") as file:
        cells = [[value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows]
        csv.writer(file, delimiter=separator).writerows([list(rows[0]), *cells, [""] * len(rows[0])])
    return Path(path)


def saved_every_way(row):
    Path("a.json").write_text(json.dumps([row], indent=2))
    yield from (Path("a.json"), write_rows(Path("a.jsonl"), [row]), write_parquet(Path("a.parquet"), [row]))
    for name, separator in [("a.csv", ","), ("b.CSV", ";"), ("a.tsv", "\t")]:
        yield write_csv(name, [row], separator)


TEXT = st.lists(st.sampled_from([*"a0é,;\t\n\"'[{ ", "<|im_end|>", "\u2028"]), max_size=6).map(
    lambda c: f"x{''.join(c)}1"
)


@settings(max_examples=12, suppress_health_check=["function_scoped_fixture"])
@given(rules=st.just("") | TEXT, question=TEXT, thought=st.just("") | TEXT, answer=TEXT)
def test_every_layout_in_every_format_gives_the_same_token_ids(hybrid, hybrid_folder, rules, question, thought, answer):
    messages = [*[system(rules)] * bool(rules), user(question)]
    [expected] = hybrid.chat.examples([Demonstration(messages, thought, answer)])
    if "<" not in rules + question:  # transformers would take a typed tag for a control token
        assert (
            expected[0]
            == hf_tokenizer(hybrid_folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    for row in layouts(rules, question, thought, answer):
        for path in saved_every_way(row):
            assert list(hybrid.chat.examples(list(reader.read_rows(path, demonstration)))) == [expected], (row, path)
            [read] = reader.read_rows(path, prompt_row)
            assert conversation(read) == messages and prompt_row(read) == read


@pytest.mark.parametrize("number", range(9))
def test_every_command_reads_every_layout(number, hybrid_folder, capsys):
    rows = [list(layouts("Be brief.", f"{n}?", "hm", "1"))[number] for n in range(12)]
    data = write_csv("a.csv", [{"answer": "1", "alpha": 0.5} | row for row in rows], ";")
    command(sft, model=hybrid_folder, data=data, out="sft", max_steps=1)
    assert "12 for training, of which 12 think" in capsys.readouterr().out
    sampling = {"model": hybrid_folder, "data": data, "max_new_tokens": 2}
    command(sample, **sampling, out="samples")
    assert read_rows(Path("samples"))[0]["messages"] == [system("Be brief."), user("0?")]
    command(dpo_tr, **sampling, reward="exact", alpha=0, prompts_per_round=2, dry_run=True)
    if "question" not in rows[0]:  # whose `answer` is the gold one here
        command(reward, reward="exact", data=data, out="scored")
        command(evaluation, task="exact", data=data, responses=data, out="graded")
        assert [row["reward"] for name in ("scored", "graded/rows.jsonl") for row in read_rows(Path(name))] == [1] * 24
        command(prepare, source="chats", path=data, out="prepared")
        assert {row.thought for row in reader.read_rows("prepared/sft.jsonl", demonstration)} == {"hm", ""}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, ([user("Add.\n\n1 2")], "", "3")),
        (
            {"instruction": "B", "history": [["A", "hm\n</think>\na"]], "output": "b"},
            ([user("A"), assistant("a", "hm"), user("B")], "", "b"),
        ),
        ({"problem": "Q", "response": MARKED}, ([user("Q")], "R", "A")),
        ({"prompt": "Q", "response": "[THINK]R[/THINK]A"}, ([user("Q")], "R", "A")),
        ({"prompt": "Q", "response": "A", "reasoning": "off"}, ([user("Q")], "", "A")),
        (
            {"messages": [user("Q"), assistant("A") | {"weight": 1}, user("?"), assistant("B") | {"weight": 0}]},
            ([user("Q")], "", "A"),
        ),
        (
            {"messages": [{"role": "developer", "content": "S"}, user("Q"), assistant("A")], "system": "S"},
            ([system("S"), user("Q")], "", "A"),
        ),
    ],
)
def test_what_a_row_says_beside_its_text_is_honoured(row, expected):
    assert demonstration(row) == Demonstration(*expected)


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("Q"), CALL]}, "'tool_calls' is not supported"),
        ({"prompt": "Q", "response": "A", "tools": [{"name": "f"}]}, "'tools' is not supported"),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0}]}, "not to be trained on"),
        ({"prompt": "Q", "completion": "A", "label": False}, "not to be trained on"),
        ({"prompt": "Q", "completion": "A", "label": "FALSE"}, "not to be trained on"),
        ({"prompt": None, "response": "A"}, "'prompt' is empty"),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0.5}]}, "0 or 1"),
        ({"prompt": "Q", "response": "A", "finish_reason": "length"}, "cut off"),
        ({"prompt": "Q", "response": None}, "empty answer"),
        ({"prompt": "Q", "response": "<think>R</think>A", "reasoning": "other"}, "two different thoughts"),
        ({"prompt": "Q", "response": "<|channel|>analysis<|message|>R"}, "channel"),
        ({"messages": [system("S"), user("Q"), assistant("A")], "system": "other"}, "disagree"),
        ({"question": "Q", "choices": ["a", "b"], "answer": "a"}, "'question' and 'choices'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Found prompt, chosen, rejected"),
        ({"messages": "[{'role': 'user'}]"}, "in JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(row, cause):
    with pytest.raises(UserError, match=cause):
        demonstration(row)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "prompt\nQ".encode("utf-16"), "UTF-16"),
        ("a.xlsx", b"PK\3\4....", "workbook"),
        ("a.csv", "prompt,answer\nQ,1\né,2".encode("cp1252"), "row 2: not valid UTF-8"),
        ("a.csv", b"prompt,answer\nQ,1\nQ,1,5", "row 2: 3 cells"),
        ("a.csv", b"Prompt,prompt\nQ,R", "same name"),
        ("a.csv", b'prompt,answer\n"Q,1', "not valid CSV"),
        ("a.csv", b"prompt\n\"[{'role': 'system'}\n {'role': 'user'}]\"", "neither JSON nor"),
        ("a.txt", b"prompt,answer\nQ,1", "or a .csv file"),
        ("a.parquet", b"PAR1 and no more", "not a whole parquet"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(reader.read_rows(name, prompt_row))


def test_cells_stay_text_and_old_line_ends_and_excels_first_line_are_read():
    Path("a.csv").write_bytes(b"sep=;\rPrompt;Answer;alpha\r007;1.50;2\r[1];TRUE;\r")
    expected = [{"prompt": "007", "answer": "1.50", "alpha": 2}, {"prompt": "[1]", "answer": "TRUE", "alpha": None}]
    assert list(reader.read_rows("a.csv", prompt_row)) == expected


def test_a_chat_as_pandas_writes_it_is_a_chat_and_a_space_may_follow_each_separator():
    Path("a.csv").write_text(f'prompt, answer\n"{[user("Q")]}", "7"')
    [row] = reader.read_rows("a.csv", prompt_row)
    assert (conversation(row), row["answer"]) == ([user("Q")], "7")


def test_a_tables_whole_numbers_and_a_macs_accents_are_graded_as_they_were_meant():
    Path("a.csv").write_text("id,prompt,answer\n1.0,Q,12.0\n2 ,R,Cafe\u0301\n3,S,1.50", encoding="utf-8")
    write_rows(Path("b.jsonl"), [{"id": n, "response": text} for n, text in enumerate(["12", "Caf\u00e9", "1.5"], 1)])
    command(evaluation, task="exact", data="a.csv", responses="b.jsonl", out="out")
    assert [row["reward"] for row in read_rows(Path("out/rows.jsonl"))] == [1, 1, 0]


def test_json_lines_are_not_written_under_a_tables_name():
    write_rows(Path("a.jsonl"), [{"prompt": "Q", "answer": "1", "response": "1"}])
    with pytest.raises(UserError, match="JSON Lines"):
        command(reward, reward="exact", data="a.jsonl", out="scored.CSV")


def test_a_row_without_its_hidden_tests_is_not_graded_on_the_rest():
    row = {"prompt": "Q", "response": "A", "tests": [{"input": "", "output": ""}], "hidden_tests": "[]"}
    write_rows(Path("a.jsonl"), [reader.without_hidden_tests(row)])
    with pytest.raises(UserError, match="hidden tests were left out"):
        command(reward, reward="code", data="a.jsonl", out="scored.jsonl")


def test_scoring_and_evaluation_read_a_reply_alike():
    Path("mine.py").write_text("f = lambda row, answer: 'secret' in str(row)")
    replies = [{"response": "1", "finish_reason": "length"}, {"response": None}]
    replies += [{"response": "1", "thought": None, "reasoning_content": "secret"}, {"response": "secret\n</think>1"}]
    data = write_rows(Path("a.jsonl"), [{"id": n, "prompt": "Q", "answer": "1"} | row for n, row in enumerate(replies)])
    for name, expected in {"exact": [0, 0, 1, 1], "mine.py:f": [0] * 4}.items():
        command(reward, reward=name, data=data, out="scored", overwrite=True)
        command(evaluation, task=name, data=data, responses=data, out="graded", overwrite=True)
        assert [[row["reward"] for row in read_rows(Path(file))] for file in ("scored", "graded/rows.jsonl")] == [
            expected
        ] * 2
    assert [row["mode"] for row in read_rows(Path("graded/rows.jsonl"))] == ["direct", "direct", "think", "think"]


def test_a_users_reward_is_a_task_whatever_its_scale():
    Path("mine.py").write_text("f = lambda row, answer: -len(answer)")
    data = write_rows(Path("a.jsonl"), [{"prompt": "Q", "response": "four"}])
    command(evaluation, task="mine.py:f", data=data, responses=data, out="graded")
    command(plot, runs=["graded"], out="report")
    assert "reward / thinks" in Path("report/table.md").read_text() and "-4.00" in Path("report/table.md").read_text()


def test_prepare_reads_a_folders_json_files_and_counts_the_rows_that_it_cannot_use(capsys):
    rows = [{"messages": [user(f"{n}"), assistant("A", "R")]} for n in range(10)]
    write_rows(Path("in/a.jsonl"), [{"messages": [user("Q"), CALL]}, {"prompt": "P", "response": None}])
    Path("in/b.json").write_text(json.dumps(rows))
    command(prepare, source="chats", path="in", out="out")
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("8 kept", "1 dropped, 'tool_calls' is not", "1 dropped, empty answer"))


def test_held_out_prompts_are_never_trained_on_but_for_the_generated_easy_ones(hybrid_folder):
    easy, longer = {"prompt": "31%7", "domain": "easy"}, {"messages": [user("Why so?"), assistant("A"), user("More")]}
    rows = [
        {"id": n, "answer": 1} | row for n, row in enumerate([easy, {"prompt": "a"}, {"prompt": "why  SO ?"}, longer])
    ]
    flags = {
        "model": hybrid_folder,
        "reward": "exact",
        "alpha": 0,
        "rounds": 1,
        "prompts_per_round": 8,
        "max_new_tokens": 1,
    }
    flags |= {"data": write_rows(Path("a.jsonl"), rows), "out": "run"}
    command(dpo_tr, **flags, held_out=write_rows(Path("test.jsonl"), [easy, {"prompt": "Why so?"}]))
    assert {row["id"] for row in read_rows(Path("run/samples/round-1.jsonl"))} == {0, 1}
    with pytest.raises(UserError, match="other contents in --held-out"):
        command(dpo_tr, **flags | {"rounds": 2})
    with pytest.raises(UserError, match="nothing is left"):
        command(dpo_tr, **flags | {"data": write_rows(Path("b.jsonl"), rows[1:]), "held_out": "b.jsonl"})


def test_no_file_of_prepares_holds_a_test_prompt_in_another_spacing_or_as_a_chats_start():
    starts = [[user(f"Q {n}?")] for n in range(60)] + [[user(f"q{n} ?")] for n in range(60)]
    chats = starts + [[*start, assistant("A"), user("Go on")] for start in starts]
    data = write_rows(Path("a.jsonl"), [{"messages": [*chat, assistant("A", "R")]} for chat in chats])
    command(prepare, source="chats", path=data, prompts_size=100, out="out")

    def texts(name):
        rows = map(conversation, read_rows(Path(f"out/{name}.jsonl")))
        return ["".join(turn["content"] for turn in row).replace(" ", "").lower() for row in rows]

    assert texts("sft") and not [
        text for text in texts("sft") + texts("prompts") if text.startswith(tuple(texts("test")))
    ]
    command(prepare, source="smol", test_size=3000, out="sums")
    trained = {
        conversation(row)[0]["content"] for name in ("sft", "prompts") for row in read_rows(Path(f"sums/{name}.jsonl"))
    }
    assert {row["domain"] for row in read_rows(Path("sums/test.jsonl")) if row["prompt"] in trained} == {"easy"}


def test_livecodebench_keeps_the_days_of_its_window():
    days = ["2024-07-31", "2024-08-01", "2025-01-31", "2025-02-01"]
    data = write_rows(
        Path("a.jsonl"), [livecodebench() | {"contest_date": f"{day}T19:30:00", "question_id": day} for day in days]
    )
    command(prepare, source="livecodebench", path=data, start_date=days[1], end_date=days[2], out="out")
    assert [row["id"] for row in read_rows(Path("out/test.jsonl"))] == days[1:3]


@pytest.mark.parametrize("name", ["prompt", "instruction", "query"])
def test_earlier_turns_are_in_the_prompt_whatever_holds_the_last(name):
    row = prompt_row({name: "And doubled?", "history": [["3+4?", "7"]]})
    assert conversation(row) == [user("3+4?"), assistant("7"), user("And doubled?")] and prompt_row(row) == row


@pytest.mark.parametrize("chat", [{"prompt": "Which is a metal?"}, {"messages": [user("Which is a metal?")]}])
@pytest.mark.parametrize(
    "field",
    [
        {"context": "Zinc is one."},
        {"Options": ["neon", "zinc"]},
        {"choices": {"text": ["neon", "zinc"]}},
        {"input": "neon, zinc"},
        {"instruction": "Be brief."},
        {"documents": [{"text": "Zinc is one."}]},
        {"enable_thinking": False},
        {"image": "a.png"},
    ],
)
def test_a_field_that_would_change_the_prompt_is_refused_by_name(chat, field):
    for read in (prompt_row, demonstration):
        with pytest.raises(UserError, match=f"'{next(iter(field)).lower()}'"):
            read(chat | field | {"response": "zinc"})


def test_a_field_that_the_prompt_already_holds_and_any_other_passes_through():
    row = {"prompt": "Neon or zinc?\n(a) neon (b) zinc", "options": ["neon", "zinc"], "question": "Neon or  zinc?"}
    assert prompt_row(row | {"split": "dev", "context": ""}) == row | {"split": "dev", "context": ""}


def rewards(rows, name="exact"):
    command(reward, reward=name, data=write_rows(Path("in.jsonl"), rows), out="out.jsonl", overwrite=True)
    return [row["reward"] for row in read_rows(Path("out.jsonl"))]


def test_every_way_to_say_that_a_reply_was_cut_off_counts():
    cut = [{"stop_reason": "model_length"}, {"finish_reason": {"type": "length", "length": 8}}, {"truncated": True}]
    cut += [{"finishReason": "MAX_TOKENS"}, {"done_reason": "length"}, {"finish_reason": None, "stop_reason": "abort"}]
    whole = [{"finish_reason": {"type": "stop", "matched": 2}}, {"stop_reason": 128009}, {"stop_reason": "end_turn"}]
    whole += [{"truncated": False}, {"finish": "stop", "finish_reason": "length"}]
    assert rewards([{"prompt": "Q", "answer": "7", "response": "7"} | end for end in cut + whole]) == [0] * 6 + [1] * 5


def test_an_end_token_is_no_part_of_an_answer():
    ends = ["<|im_end|>", "<|im_end|>\n<|endoftext|><|endoftext|>", "</s>", " <|eot_id|>", "<end_of_turn>\n"]
    ends.append("<\uff5cend\u2581of\u2581sentence\uff5c>")
    assert rewards([{"prompt": "Q", "answer": "Oslo", "response": "Oslo" + end} for end in ends]) == [1] * 6
    for text in ("<s>old</s>", "<|im_end|> ends a turn"):
        assert demonstration({"prompt": "Q", "response": text}).answer == text
    assert demonstration({"prompt": "Q", "response": "Oslo<|im_end|>"}).answer == "Oslo"


def test_a_gold_that_is_a_json_number_or_has_aliases_is_met_as_the_file_means_it():
    cases = [(1e-5, "0.00001"), (2.5, "2.50"), (True, "true"), (2.5, "2.51"), (True, "false"), (2.5, "nan")]
    rows = [{"prompt": "Q", "answer": gold, "response": text} for gold, text in cases]
    rows += [{"prompt": "Q", "answer": "UK", "aliases": ["Britain"], "response": text} for text in ("Britain", "Oz")]
    assert rewards(rows) == [1, 1, 1, 0, 0, 0, 1, 0]


def test_a_batch_apis_files_are_matched_by_custom_id():
    def answered(name, text, finish="stop"):
        response = {"status_code": 200, "body": completion(text, finish)}
        return {"id": f"batch_{name}", "custom_id": name, "response": response, "error": None}

    asked = [{"custom_id": name, "body": {"model": "m", "messages": [user(name)]}, "answer": "3"} for name in "abcd"]
    message = {"role": "assistant", "content": [{"type": "text", "text": "3"}], "stop_reason": "end_turn"}
    replies = [{"custom_id": "d", "result": {"type": "succeeded", "message": message}}]
    replies += [answered("c", "3", "length"), answered("b", "4"), answered("a", "3")]
    flags = {"task": "exact", "data": write_rows(Path("in.jsonl"), asked), "out": "out"}
    command(evaluation, **flags, responses=write_rows(Path("replies.jsonl"), replies))
    assert [row["reward"] for row in read_rows(Path("out/rows.jsonl"))] == [1, 0, 0, 1]
    failed = write_rows(Path("failed.jsonl"), [{"custom_id": "a", "response": None, "error": {"code": "expired"}}])
    with pytest.raises(UserError, match="the request a failed"):
        command(evaluation, **flags, responses=failed, overwrite=True)


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.tsv", 'prompt\tanswer\n"To be?\t1\n2+2\t4\nIs it 12"\t3\n', ['"To be?', "2+2", 'Is it 12"']),
        ("a.tsv", 'prompt\tanswer\n"Hi" means?\t1\n"Say ""a"""\t2\n', ['"Hi" means?', 'Say "a"']),
        ("a.tsv", 'prompt\tanswer\n"two\nlines"\t1\n', ["two\nlines"]),
        ("a.csv", "prompt,answer\na,1\n\ufeffPrompt,Answer\nb,2\n", ["a", "b"]),
        ("a.csv", "Our questions, March\n\nprompt;answer\na;1\n", ["a"]),
        ("a.json", '{"version": 2, "data": [{"prompt": "a"}, {"prompt": "b"}]}', ["a", "b"]),
        ("a.json", '{\n "examples": [\n  {"prompt": "a"}\n ]\n}\n', ["a"]),
        ("a.jsonl", '{"prompt": "a", "data": [{"prompt": "b"}]}', ["a"]),
    ],
)
def test_files_as_people_save_them_give_their_rows(name, content, prompts):
    Path(name).write_text(content)
    assert [row["prompt"] for row in reader.read_rows(name, prompt_row)] == prompts


@pytest.mark.parametrize("module", [dpo_tr, reward, switch])
def test_gold_answers_with_no_reward_are_asked_about_and_nothing_is_downloaded(module, hybrid_folder):
    data = write_rows(Path("in.jsonl"), [{"prompt": f"{n}", "answer": "1", "response": "1"} for n in range(30)])
    with pytest.raises(UserError, match="gold 'answer', so which --reward"):
        command(module, **{} if module is reward else {"model": hybrid_folder}, data=data, out="out")


def test_the_default_reward_model_is_announced(capsys):
    assert default_reward([{"prompt": "Q", "answer": None}]) == "Nexusflow/Athene-RM-8B"
    assert "16 GB" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_the_blank_reasoning_that_vllm_and_sglang_give_a_direct_reply_is_no_thought(name):
    from text.client import read_completion
    from text.replies import reply_fields

    message = {"role": "assistant", "content": "\n\n4", name: "\n\n"}
    assert reply_fields({"response": message, "prompt": "Q"})["mode"] == "direct"
    assert demonstration({"messages": [user("Q"), message]}).thought == ""
    assert read_completion({"choices": [{"message": message, "finish_reason": "stop"}]}).thought == ""


def test_a_row_to_learn_from_takes_no_arguments_for_the_template():
    with pytest.raises(UserError, match="'chat_template_kwargs'"):
        demonstration({"prompt": "Q", "response": "A", "chat_template_kwargs": {"enable_thinking": False}})


TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_parameters": {"temperature": 0.6, "tools": TOOLS}}, "tools"),
        ({"spans": [{"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}]}, "chat_template_kwargs"),
        ({"reasoning_effort": "none"}, "reasoning_effort"),
        ({"reasoning": {"enabled": False}}, "reasoning"),
        ({"thinking": {"type": "disabled"}}, "thinking"),
        ({"think": False}, "think"),
    ],
)
def test_a_setting_at_any_depth_is_refused_by_name(fields, name):
    with pytest.raises(UserError, match=f"'{name}'"):
        prompt_row({"messages": [user("Q")]} | fields)
    harmless = {"messages": [user("Q")], "tools": TOOLS, "sent": {"tools": TOOLS, "tool_choice": "auto", "user": "a"}}
    assert prompt_row(harmless) == harmless


@pytest.mark.parametrize("options", [{}, {"preserve_thinking": True}])
def test_an_earlier_thought_is_shown_or_dropped_as_the_template_says(options, hybrid, hybrid_folder):
    template = "{% for m in messages %}{{ m.reasoning_content if preserve_thinking }}{{ m.content }}.{% endfor %}"
    chat, messages = (
        type(hybrid.chat)(hybrid.chat.tokenizer, template, {}, []),
        [user("Q"), assistant("A", "hm"), user("R")],
    )
    row = prompt_row({"messages": messages, "chat_template_kwargs": options})
    expected = hf_tokenizer(hybrid_folder).apply_chat_template(messages, chat_template=template, **options)["input_ids"]
    assert encode_prompt(row, chat, 99, "auto").ids == expected


def test_a_prompts_text_parts_are_joined_by_line_breaks_and_a_replys_by_nothing():
    parts = [{"type": "text", "text": text} for text in "ab"]
    found = demonstration({"messages": [user(parts), assistant(parts), user("Q"), assistant(parts)]})
    assert found == Demonstration([user("a\nb"), assistant("a\nb"), user("Q")], "", "ab")


@pytest.mark.parametrize(
    "text",
    [
        '<details type="reasoning" done="true">\n<summary>Thought for 2 seconds</summary>\n> 28 fits.\n</details>\n3',
        "<|channel>thought\n28 fits.\n<channel|>3",
    ],
)
def test_other_programs_thoughts_are_not_graded(text):
    assert demonstration({"prompt": "Q", "response": text}) == Demonstration([user("Q")], "28 fits.", "3")


def test_a_lone_tag_inside_a_line_is_refused_unless_the_row_says_what_it_is():
    row = {"prompt": "Q", "response": "So 3 is left.</think>3"}
    with pytest.raises(UserError, match="cannot tell if a </think>"):
        demonstration(row)
    assert demonstration(row | {"thought": ""}).answer == row["response"]


def test_a_batch_of_the_responses_api_is_read():
    def answered(name, status, *more):
        output = [*more, {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "3"}]}]
        return {"custom_id": name, "response": {"body": {"object": "response", "status": status, "output": output}}}

    replies = [
        answered("a", "completed"),
        answered("b", "completed", {"type": "reasoning", "summary": []}),
        answered("c", "incomplete"),
    ]
    data = write_rows(Path("in.jsonl"), [{"id": name, "prompt": name, "answer": "3"} for name in "abc"])
    command(evaluation, task="exact", data=data, responses=write_rows(Path("replies.jsonl"), replies), out="out")
    found = [(row["reward"], row["mode"]) for row in read_rows(Path("out/rows.jsonl"))]
    assert found == [(1, "direct"), (1, "think"), (0, "direct")]


def test_a_choice_may_quote_its_option():
    assert rewards([{"prompt": "Q", "answer": "B", "response": "Answer:\n> B) iron"}], "choice") == [1]
