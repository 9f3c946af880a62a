"""A reply's final answer. `--reward agree` compares two of them, and the exit asks when one is settled.

Only what a reply marks as its answer counts. To guess at one in prose would call "17 is prime" and "17 is not" equal.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from graders import choice, exact, maths

SHORT = 160  # characters of a reply that is its own final answer
BOX = "\\boxed{"
STATED = re.compile(r"(?is)((?:\bthe )?(?:\bfinal )?\banswer(?: is\b:?|\**:)\**)(.+)")
CALL = re.compile(r"(?s)<tool_call>(.*?)</tool_call>")
FUNCTION = re.compile(r"(?s)\s*<function=([^>]+)>(.*)</function>\s*")  # Qwen3.5's form of a call
PARAMETER = re.compile(r"(?s)<parameter=([^>]+)>\n?(.*?)\n?</parameter>")
NAME = re.compile(r"[^\W\d_]{2,}(?:[.,]? [^\W\d_]+)*")  # words, in which case and braces do not count
FENCE = re.compile(r"(?s)```(?:json)?\n(.*)```")


@dataclass(frozen=True)
class FinalAnswer:
    """A reply could be as short as `lead` and then `text`, which is the part that can be right or wrong."""

    lead: str
    text: str
    rest: str = ""  # what the reply went on to say


def as_json(text: str) -> str | None:
    """An object or a list, spelt in one way whatever its spacing and the order of its keys."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return json.dumps(value, sort_keys=True)
    return None


def as_call(text: str) -> str:
    if function := FUNCTION.fullmatch(text):
        arguments = sorted((name, as_json(value) or value) for name, value in PARAMETER.findall(function[2]))
        return json.dumps([function[1], arguments, PARAMETER.sub("", function[2]).strip()])
    return as_json(text) or text.strip()


def structure(reply: str) -> list[str]:
    """Its tool calls, or else the JSON that it consists of, if any."""
    if calls := CALL.findall(reply):
        return list(map(as_call, calls))
    fenced = FENCE.fullmatch(reply)
    return list(filter(None, [as_json(fenced[1] if fenced else reply)]))


def stated(reply: str) -> list[str]:
    """Its boxes, or all that follows "the answer is", or the one number or letter that it consists of."""
    if boxes := maths.final_boxes(reply)[0]:
        return boxes
    found, bare = STATED.search(reply), exact.untagged(reply).removesuffix(".")
    if found:
        return [found[2].strip().removesuffix(".").strip("*")]
    return [bare] if maths.NUMBER.fullmatch(bare) or choice.is_letter(bare) else []


def final_answer(reply: str) -> FinalAnswer | None:
    """None for prose, and for a long reply with several answers."""
    whole = FinalAnswer("", reply)
    if structure(reply):
        return whole
    if len(boxes := maths.final_boxes(reply)[0]) == 1 and (box := BOX + boxes[0] + "}") in reply:
        return FinalAnswer(BOX, boxes[0] + "}", reply.partition(box)[2])
    if len(reply) <= SHORT:
        return whole
    found = STATED.search(reply)
    return FinalAnswer(found[1], found[2]) if found and len(found[2]) <= SHORT else None


def loosely(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def units(answer: str) -> list[str]:
    """Its words and signs, which the maths grader would drop: it takes 5 mg for 5 g, and a set for a pair."""
    return sorted(re.findall(r"[^\W\d_]+|[%°€£¥]|\\{", re.sub(r"\\(?!mu|circ)[a-z]+", " ", answer)))


def equal(first: str, second: str) -> bool:
    letters = [re.fullmatch(r"\(?([A-Ja-j])\)?", maths.as_words(answer)) for answer in (first, second)]
    if letters[0] and letters[1]:
        return letters[0][1].upper() == letters[1][1].upper()
    words = [maths.as_words(answer) for answer in (first, second)]
    if all(map(NAME.fullmatch, words)):
        return loosely(words[0]) == loosely(words[1])
    is_formula = units(first) == units(second) and not maths.PROSE.search(first)
    return first == second or (is_formula and maths.grade({"answer": first}, BOX + second + "}"))


def agree(first: str, second: str) -> bool:
    """Do two replies give the same answer? In doubt they do not, and so the prompt goes on thinking."""
    first, second = first.strip(), second.strip()
    if structure(first) or structure(second):
        return structure(first) == structure(second)
    ours, theirs = stated(first), stated(second)
    if ours and theirs:
        return len(ours) == len(theirs) and all(map(equal, ours, theirs))
    return loosely(first) == loosely(second)
