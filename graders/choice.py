"""Multiple choice: is the letter that a reply settles on the gold one?"""

import re

from graders import exact
from runtime.log import require
from text.rows import Row

LETTERS = "ABCDEFGHIJ"
MARKUP = re.compile(r"\\(?!boxed)[a-z]+\{|\\[()[\]]|[*_$\"`#}]")
HEDGE = re.compile(r"\b[A-J]\)?,? or (?:\\boxed\{|option )?\(?[A-J]\b")
NAME = r"answer(?: to th\w+ \w+)?|(?:correct|right|best|final) (?:option|choice|letter|one)"
NAME += "|r[ée]ponse|respuesta|resposta|antwort|risposta"
VERB = r"[:=\n-]|(?:is|es|est|ist|(?:would|should|must) be)\b(?: therefore| thus)?"
# A bare A or I may only begin a sentence, and a small letter may be a word.
LETTER = r"([B-HJ]|[AI](?! (?!because|since)[a-z]|')|[a-j](?=[).\]]*\s*$|\)))\b"
STATED = re.compile(
    r"\\boxed\{[ (]{0,3}([A-Ja-j])\b(?! ?[=+^])"
    rf"|(?i:\b(?:{NAME}) ?(?:{VERB})(?:[\s:(\[>-]|option|choice){{0,12}}){LETTER}"
    r"|(?:答案|选项?|正解)(?:应?该?[是为选]|は)?[\s:(\uff1a\uff08]*([A-J])(?![A-Za-z])"
)
# Weaker wordings, which a reply also uses while it weighs the options.
FAVOURED = re.compile(
    r"(?im:(?:^|[.,:] |\b(?:so|thus|hence|therefore) )(?:option |choice )?)\(?([A-J])\)? is (?:the )?"
    r"(?:correct|right|best|answer)\b"
    rf"|\bI(?:'ll|'d| will| would)? (?:choose|pick|select|go with) (?:option |choice )?\(?{LETTER}"
)
ALONE = re.compile(r"(?:(?:Option|Choice) (?!\S+ [a-z]))?[(\[]?([A-Ja-j])(?:[)\].]*|[).:] .*)")


def chosen(answer: str) -> str | None:
    """The last letter stated as the answer; else a reply that is one option; else the only letter it favours."""
    text = HEDGE.sub("?", MARKUP.sub("", exact.untagged(answer))).strip()
    if stated := STATED.findall(text):
        return "".join(stated[-1]).upper()
    first, _, rest = text.partition("\n")  # a reply may lead with its option, unless it goes on to list others
    if alone := ALONE.fullmatch(text if re.search(r"(?m)^\W*(?:Option )?[A-J][).:]", rest) else first.strip()):
        return alone[1].upper()
    favoured = {"".join(groups).upper() for groups in FAVOURED.findall(text)}
    return favoured.pop() if len(favoured) == 1 else None


def is_letter(gold: object) -> bool:
    return str(gold).strip().upper() in list(LETTERS)


def check(row: Row) -> None:
    require(is_letter(row.get("answer")), "needs a letter from A to J as its gold 'answer'")


def grade(row: Row, answer: str) -> bool:
    return chosen(answer) == row["answer"].strip().upper()
