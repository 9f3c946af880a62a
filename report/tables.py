"""Tables of text, in Markdown and in LaTeX."""

import re
from math import isnan

Cells = dict[str, dict[str, str]]  # by row, then by column


def escape(text: str) -> str:
    """One line that Markdown shows as it is. An underscore inside a word is no markup."""
    return re.sub(r"[\\`*\[\]<>|$~]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def spaced(name: str) -> str:
    """A folder's name as words."""
    return re.sub(r"(?<!DPO)-|-(?!tr\b)", " ", name)


def grid(corner: str, cells: Cells) -> list[list[str]]:
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [[corner, *columns]]
    return rows + [[spaced(name), *(row.get(column, "") for column in columns)] for name, row in cells.items()]


def table(corner: str, cells: Cells) -> str:
    rows = [[escape(cell) for cell in row] for row in grid(corner, cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def show(value: float, spec: str) -> str:
    return "-" if isnan(value) else format(value, spec)


def latex(corner: str, cells: Cells) -> str:
    """A tabular for the booktabs package."""
    named = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    named |= {sign: f"${sign}$" for sign in "<>|"} | {sign: "\\" + sign for sign in "&%$#_{}"}

    def text(cell: str) -> str:
        escaped = " ".join(cell.split()).translate(str.maketrans(named))
        return f"{{{escaped}}}" if escaped.startswith(("[", "*")) else escaped  # else the \\ before it would take it

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in grid(corner, cells))
    columns = "l" + "r" * (len(grid(corner, cells)[0]) - 1)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])
