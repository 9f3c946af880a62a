"""When two replies have the same final answer."""

import pytest

from routing import rewards
from routing.answers import FinalAnswer, agree, final_answer
from runtime.log import UserError

ESSAY = "There are 3 things to weigh before you sign a lease, and each one takes some care. " * 3
CALL = '<tool_call>\n{"name": "book", "arguments": {%s}}\n</tool_call>'
XML = "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>"
TOWN, NIGHTS = "<parameter=town>\nLyon\n</parameter>\n", "<parameter=nights>\n2\n</parameter>\n"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("4", "4.0"),
        (ESSAY + r"So it is $\boxed{\frac{1}{2}}$.", r"\boxed{0.5}"),
        (ESSAY + "The answer is 1,200.", "1200"),
        (ESSAY + "The answer is B.", "B"),
        ("The answer is (b).", r"\boxed{\text{B}}"),
        (r"\boxed{\text{Paris}}", "The answer is **Paris**."),
        (r"\boxed{x + 1}", r"\boxed{1+x}"),
        ("The capital is  Paris.", "the capital is Paris"),
        ('{"a": 1, "b": [2]}', '```json\n{"b":[2],"a":1}\n```'),
        ("Let me look. " + CALL % '"town": "Lyon", "nights": 2', CALL % '"nights":2,"town":"Lyon"'),
        (XML % ("book", TOWN + NIGHTS), XML % ("book", NIGHTS + TOWN)),
    ],
)
def test_the_same_answer_agrees(first, second):
    assert agree(first, second) and agree(second, first)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("4", "5"),
        ("5!", "5"),
        ("Yes, 17 is prime.", "No, 17 is composite."),
        ("5 mg", "5 g"),
        ("The answer is 5 mg.", "The answer is 5 g."),
        (r"\boxed{5 \text{ cm}}", r"\boxed{5 \text{ km}}"),
        (r"\boxed{50\%}", r"\boxed{50}"),
        (r"\boxed{\$5}", r"\boxed{5€}"),
        (r"\boxed{no}", r"\boxed{on}"),
        (r"\boxed{a*b}", r"\boxed{a+b}"),
        (r"\boxed{\sqrt{x+y}}", r"\boxed{\sqrt{x}+y}"),
        (r"\boxed{\frac{ab}{c}}", r"\boxed{\frac{a}{bc}}"),
        (r"\boxed{(a,b)}", r"\boxed{\{a,b\}}"),
        (r"\boxed{(1,2)}", r"\boxed{\{1,2\}}"),
        (r"\boxed{r}", r"\boxed{R}"),
        ("The answer is 2*3.", "The answer is 23."),
        ("The answer is Mr. Smith.", "The answer is Mr. Jones."),
        ("The answer is 3 or 4.", "The answer is 4."),
        (r"x = \boxed{1}, and then y = \boxed{2}", r"x = \boxed{3}, and then y = \boxed{2}"),
        ("Therefore she has 18 left.", "Therefore he owes 18."),
        ("The answer is B.", "The answer is (C)."),
        ('{"name": "Al", "age": 21}', '{"name": "Bo", "age": 21}'),
        ('{"on": true}', '{"on": 1}'),
        ('{"id": "aB"}', '{"id": "ab"}'),
        ('<CALL>[{"name": "cancel", "seats": 4}]</CALL>', '<CALL>[{"name": "reserve", "seats": 4}]</CALL>'),
        (CALL % '"town": "Lyon"', CALL % '"town": "Nice"'),
        (CALL % '"town": "Lyon"', 2 * (CALL % '"town": "Lyon"')),
        (XML % ("book", TOWN), XML % ("cancel", TOWN)),
    ],
)
def test_different_answers_never_agree(first, second):
    assert not agree(first, second) and not agree(second, first)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (ESSAY + r"So $\boxed{\frac{1}{2}}$.", FinalAnswer("\\boxed{", r"\frac{1}{2}}", "$.")),
        (ESSAY + "The answer is 7.", FinalAnswer("The answer is", " 7.")),
        ("Paris.", FinalAnswer("", "Paris.")),
        (ESSAY + CALL % "", FinalAnswer("", ESSAY + CALL % "")),
        (ESSAY, None),
    ],
)
def test_a_final_answer_is_the_box_or_a_short_reply_or_a_call(reply, expected):
    assert final_answer(reply) == expected


def test_a_log_that_is_mostly_prose_needs_a_judge():
    replies = [(ESSAY, ESSAY + "So there."), ("4", "4"), ("5", "6")]
    rows = [
        {"prompt": str(n), "asked": mode, "response": text}
        for n, both in enumerate(replies)
        for mode, text in zip(("think", "direct"), both, strict=True)
    ]
    assert [row["reward"] for row in rewards.agreement(rows)] == [1, 0, 1, 1, 1, 0]
    with pytest.raises(UserError, match="give --reward judge"):
        rewards.agreement(rows[:2])
