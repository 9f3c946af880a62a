"""The answer that a reply gives in its own words, with no box around it."""

import re

SENTENCE_END = re.compile(r"(?<=[.!?])[\"*)]*\s+|(?<!:)(?<!:\*\*)(?<!\n)\n\s*")
STATED = re.compile(r"(?i)\banswer\b[* ]*(?:is\b|[:=]|(?:would|should|must) be\b)[*: ]*")
CONCLUDING = re.compile(r"(?i)\W*(?:therefore|thus|hence|so|in (?:total|all|conclusion)|finally)\b")
BOLD = re.compile(r"\*\*([^*\n]{1,40}?)(?<!:)\*\*(?!:)")
EQUALS = re.compile(r"\b(?:is|are|was|be|equals)\b(?: equal to| about| approximately| exactly| an?| the| on)*[: ]*|= *")
VALUE = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?(?!\w)")
FORMULA = re.compile(r"\\[a-z(\[]|\$[^$\s][^$]*(?<!\s)\$|[\^√π]|\d[a-z]\b|\d:\d|\( *-?\d+ *,")
COUNTS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
SPELT = {"once": "1", "twice": "2"} | {word: str(number) for number, word in enumerate(COUNTS)}


def conclusion(text: str, in_words: bool) -> str:
    """The sentence that gives the answer, or only its end if it says "the answer is"."""
    sentences = SENTENCE_END.split(text.strip())
    if stated := [parts[-1] for parts in map(STATED.split, sentences) if parts[1:] and parts[-1].strip(" *.\n")]:
        return stated[-1]
    able = [sentence for sentence in sentences if in_words or VALUE.search(sentence) or FORMULA.search(sentence)]
    if concluding := list(filter(CONCLUDING.match, able[-2:])):
        return concluding[-1]
    return sentences[0] if in_words or not able or BOLD.search(sentences[0] + "**") else able[-1]


def answer_in(text: str, prompt: str, in_words: bool) -> str | None:
    """A number or some words. None if it may be a formula, which takes a parser, or if the reply offers a choice."""
    sentence = conclusion(text, in_words)
    if FORMULA.search(sentence) or re.search(r"\b(?:or|not)\b", sentence):
        return None
    if len(bold := BOLD.findall(sentence)) == 1 and (in_words or VALUE.search(bold[0])):
        sentence = bold[0]
    *before, last = EQUALS.split(sentence)
    if in_words:
        return last.split(",")[0].strip(" \n.!\"'*“”")
    if before and (value := VALUE.match(last.lstrip("$*"))):
        return value[0]
    values = VALUE.findall(sentence) or [SPELT[word] for word in re.findall(r"\w+", sentence) if word in SPELT]
    given = VALUE.findall(prompt)  # a conclusion often repeats the question's numbers
    return next((value for value in values if value not in given), values[0] if values else None)
