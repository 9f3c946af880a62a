"""Rule graders. Each has `check(row)`, which refuses a row that it cannot grade, and `grade(row, answer)`."""

from types import ModuleType

from runtime.log import require, say
from text.chats import prompt_row
from text.rows import Row

GRADERS = ("exact", "math", "ifeval", "code", "choice")
ATHENE = "Nexusflow/Athene-RM-8B"
FIELDS = {"code": ("tests", "hidden_tests"), "ifeval": ("instruction_id_list",)}  # the others read `answer`


def grader(name: str) -> ModuleType:
    """A rule's module, or that for a user's `function`. A run with a reward model loads none of them."""
    from graders import choice, code, exact, functions, ifeval, maths

    return dict(zip((*GRADERS, "function"), (exact, maths, ifeval, code, choice, functions), strict=True))[name]


def is_function(reward: str) -> bool:
    return ".py:" in reward


def parts(reward: str) -> list[str]:
    """A mix names graders, then one last reward: math,code,MODEL. That one's path may hold commas."""
    first, _, rest = (part.strip() for part in reward.partition(","))
    return [first, *parts(rest)] if first in GRADERS and rest else [reward]


def part_for(reward: str, row: Row) -> str:
    """The grader in a mix whose tests, instructions or gold answer the row carries, or else the last part."""
    *graders, last = parts(reward)
    for name in sorted(graders, key=lambda name: (name not in FIELDS, name != "choice")):  # the most specific first
        gold = [row.get(field) for field in FIELDS.get(name, ("answer",))]
        if name == "choice":  # a small e or i is mathematics
            gold = [value for value in gold if grader("choice").is_letter(value) and str(value).isupper()]
        if any(value not in (None, "", []) and value == value for value in gold):  # NaN != NaN
            return name
    return last


def default_reward(rows: list[Row]) -> str:
    golds = ("answer", "ground_truth", *FIELDS["code"], *FIELDS["ifeval"])
    found = next((name for row in rows for name in golds if row.get(name) not in (None, "", [])), None)
    require(not found, f"the rows have a gold '{found}', so which --reward? Give {', '.join(GRADERS)}, or {ATHENE}")
    say(f"No --reward given: using {ATHENE}. It is a download of 16 GB, and its licence is for research only.")
    return ATHENE


def gradable(reward: str | None, row: Row) -> Row:
    """A prompt row in our layout, checked for what its reward will need."""
    row = prompt_row(row)
    if (name := part_for(reward or "", row)) in GRADERS:
        grader(name).check(row)
    return row
