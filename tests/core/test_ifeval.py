"""IFEval's rules on made-up replies, and on the replies of GPT-4 that its authors published."""

import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graders.ifeval import RULES, check, details, grade
from runtime.log import UserError
from text.rows import read_rows

ENGLISH = "The weather is lovely today and we are going for a walk in the park."
GERMAN = "Das Wetter ist heute schön und wir gehen im Park spazieren."
CASES = {  # id: kwargs, a reply that obeys, and replies that do not
    "keywords:existence": ({"keywords": ["cat", "a.c"]}, "CATS like a.c", "cats like abc", "a.c"),
    "keywords:frequency": ({"keyword": "(Ha", "frequency": 2, "relation": "at least"}, "(ha (HAT", "(ha ha"),
    "keywords:forbidden_words": ({"forbidden_words": ["cat", "c++"]}, "cats, bobcat, c", "A Cat.", "I like C++ too"),
    "keywords:letter_frequency": ({"letter": "#", "let_frequency": 2, "let_relation": "less than"}, "#a", "#a #b"),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "length_constraints:number_sentences": ({"num_sentences": 2, "relation": "less than"}, "Go on.", "Go. On"),
    "length_constraints:number_words": ({"num_words": 4, "relation": "at least"}, "it's well-known", "one, two - six"),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "***a\n***\nb***", "a***b***c", "a*** ***b"),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "Elm"},
        'Oak.\n\n\n\n"ELM, I said."',
        "Elm.\n\nElms.",
        "Elm.",
        "Oak.\n\nElm.\n\nAsh.",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] of [town]", "[a] [b\nc]", "[[a]]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\np. s. Write!", "Bye. PS Write!", "pass."),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**A**\n* b - c\n  - d", "* a", "- a\n- b\n- c"),
    "detectable_format:constrained_response": ({}, "Well. My answer is maybe.", "my answer is no.", "My answer is no"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *", "*a* *b\nc*"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1: go. Day2: stay.",
        "Day 1: go. DAY 2: stay. Day three: rest.",
    ),
    "detectable_format:json_format": ({}, ' ```JSON\n{"a": [1]}\n```\n', 'Here: {"a": 1}', "[" * 9999 + "]" * 9998),
    "detectable_format:title": ({}, "A poem: <<Rain>>", "<< >>", "<<Rain\nfalls>>", "<<<>>>", "<<Rain"),
    "combination:two_responses": ({}, "a\n******\nb******", "a ****** a", "a******b******a", "a****** ******b"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi. "}, "\nsay HI.\nHi!", "Sure. Say hi."),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. any questions?"\n', "Any questions? Bye."),
    "startend:quotation": ({}, ' "One\ntwo" ', '"', '"One" two'),
    "change_case:capital_word_frequency": ({"capital_frequency": 2, "capital_relation": "at least"}, "I GO", "I Go"),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH, "СЕГОДНЯ ХОРОШАЯ ПОГОДА"),
    "change_case:english_lowercase": ({}, ENGLISH.lower(), ENGLISH, GERMAN.lower()),
    "punctuation:no_comma": ({}, "One; two\N{FULLWIDTH COMMA}three", "One, two"),
}
EVERY_RULE = {"instruction_id_list": list(CASES), "kwargs": [case[0] for case in CASES.values()]}


def row(rule, **changes):
    return {"instruction_id_list": [rule], "kwargs": [CASES[rule][0] | changes]}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_passes_only_the_reply_that_obeys_it(rule):
    _, good, *bad = CASES[rule]
    check(row(rule))
    assert grade(row(rule), good) is True
    assert [reply for reply in [*bad, "", " \n"] if grade(row(rule), reply)] == []


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("Dr. Lee paid $3.50 at example.com. Why? Nobody knows!", 3),
        ("J. K. Rowling flew to the U.S. in May.", 1),
        ('He said "Stop." (She did.) Well... almost.\n', 3),
        ('["One.", "Two."]', 2),
        ("A heading\n\nand a line", 1),
        ("1. Mix it.\n2. Bake it.", 4),
        ("1. mix it.\n2. bake it.", 2),
    ],
)
def test_sentences_are_counted_as_nltk_counts_them(text, sentences):
    rule = "length_constraints:number_sentences"
    assert [grade(row(rule, num_sentences=limit), text) for limit in (sentences, sentences + 1)] == [False, True]


@pytest.mark.parametrize(
    ("text", "words"),
    [("An X-RAY, AND/OR the U.S.A. in 2020", 3), ("I'm sure: DON'T", 3), ("O'Neil's AI-made *TV*", 1)],
)
def test_capital_words_are_counted_as_nltk_counts_them(text, words):
    rule = "change_case:capital_word_frequency"
    assert [grade(row(rule, capital_frequency=limit), text) for limit in (words, words + 1)] == [True, False]


def test_a_reply_without_letters_is_in_any_language():
    assert grade(row("language:response_language"), "12 + 30")


def test_a_reply_between_two_languages_always_gets_the_same_verdict():
    assert len({grade(row("language:response_language", language="fi"), "Otec matka syn.") for _ in range(30)}) == 1


@pytest.mark.parametrize(
    ("reply", "loose"),
    [
        ('Sure:\n"Hi"', True),
        ('"Hi"\nEnjoy!', True),
        ('Sure:\n"Hi"\nEnjoy!', True),
        ('**"Hi"**', True),
        ('Sure:\n**"Hi"**\nEnjoy!', True),
        ('Sure.\nHere:\n"Hi"', False),
    ],
)
def test_loose_forgives_a_first_line_a_last_line_and_asterisks(reply, loose):
    assert details(row("startend:quotation"), reply) == {"strict": [False], "loose": [loose]}


def test_a_prompt_needs_every_instruction_and_loose_does_not_pass_by_dropping_the_whole_reply():
    both = {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, {}]}
    assert details(both, '"Hi, you"') == {"strict": [False, True], "loose": [False, True]}
    assert not grade(both, '"Hi, you"')


def test_nulls_and_whole_floats_from_a_hub_loader_are_accepted():
    loaded = row("length_constraints:nth_paragraph_first_word", num_paragraphs=2.0, nth_paragraph=2.0, letter=None)
    check(loaded)
    assert grade(loaded, "Oak.\n\nElm.")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({}, "instruction_id_list must"),
        ({"instruction_id_list": "punctuation:no_comma", "kwargs": [{}]}, "instruction_id_list must"),
        ({"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}, {}]}, "one object for each id"),
        ({"instruction_id_list": ["punctuation:no_comma"], "kwargs": ["{}"]}, "one object for each id"),
        ({"instruction_id_list": ["no_dots"], "kwargs": [{"N": 3}]}, "unknown instruction 'no_dots'"),
        ({"instruction_id_list": [[]], "kwargs": [{}]}, "unknown instruction"),
        (row("punctuation:no_comma", limit=3), "takes the kwargs"),
        (row("keywords:frequency", keyword=None), "takes the kwargs"),
        (row("keywords:frequency", keyword=" "), "keyword must be non-blank text"),
        (row("keywords:frequency", relation="at most"), "relation must be .* not 'at most'"),
        *[(row("keywords:frequency", frequency=n), "whole number") for n in (2.5, -1, "2", True, float("inf"))],
        (row("keywords:existence", keywords="cat"), "list of words"),
        (row("keywords:existence", keywords=["cat", 1]), "each word in keywords"),
        (row("keywords:letter_frequency", letter="ab"), "one character"),
        (row("language:response_language", language="German"), "no language code 'German'"),
        *[(row("length_constraints:nth_paragraph_first_word", nth_paragraph=n), "nth_paragraph") for n in (0, 3)],
    ],
)
def test_check_names_what_is_wrong_with_a_row(bad, cause):
    with pytest.raises(UserError, match=cause):
        check(bad)


def test_check_says_how_to_install_langdetect(monkeypatch):
    monkeypatch.setitem(sys.modules, "langdetect", None)
    with pytest.raises(UserError, match="needs langdetect: pip install langdetect"):
        check(row("punctuation:no_comma"))


@given(st.lists(st.sampled_from(["*", "***", "\n", "\n\n", '"', "<<", ">>", "Elm", ". "]) | st.text(max_size=3)))
def test_any_reply_is_graded_and_strict_implies_loose(pieces):
    verdicts = details(EVERY_RULE, "".join(pieces))
    assert all(loose or not strict for strict, loose in zip(verdicts["strict"], verdicts["loose"], strict=True))


@pytest.mark.parametrize("unit", ["*", "[", "<", " ", "\n", ".", '"', "A-"])
def test_a_degenerate_reply_of_100_kb_is_graded_quickly(unit):
    start = time.process_time()
    grade(EVERY_RULE, "1." + unit * (100_000 // len(unit)) + "X")
    assert time.process_time() - start < 3


def test_the_public_rows_are_valid_and_gpt4_passes_about_216_of_271(public_data):
    rows = {row["prompt"]: row for row in read_rows(public_data / "ifeval_input_data.jsonl", dict)}
    replies = list(read_rows(public_data / "ifeval_gpt4_responses_271.jsonl.gz", dict))
    assert (len(rows), len(replies)) == (541, 271)
    for each in rows.values():
        check(each)
    passed = sum(grade(rows[reply["prompt"]], reply["response"]) for reply in replies)
    assert abs(passed - 216) <= 3
