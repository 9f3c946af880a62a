"""Put saved evaluations side by side in a table, by domain.

python plot.py --runs report/hybrid-SFT report/SGT --out report
"""

import json
from dataclasses import dataclass
from pathlib import Path

from config import run
from data.records import Row
from runlog import UserError, say


@dataclass(frozen=True, kw_only=True)
class Config:
    """Write table.md."""

    runs: list[str]
    """Folders that eval.py wrote. Each is a row, named after its folder."""
    out: str
    """The folder to write to."""


def read_cells(folder: str) -> dict[str, str]:
    path = Path(folder, "summary.json")
    try:
        domains: Row = json.loads(path.read_bytes())["by_domain"]
        return {
            name: f"{d['score']:.2f} / {d['think_rate']:.0%} / {d['mean_tokens']:.1f}" for name, d in domains.items()
        }
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a summary from eval.py: {error!r}") from error


def table(runs: list[str]) -> str:
    cells = [read_cells(folder) for folder in runs]
    domains = list(dict.fromkeys(domain for row in cells for domain in row))
    rows = [["accuracy / thinks / tokens", *domains]]
    for folder, row in zip(runs, cells, strict=True):
        rows.append([Path(folder).resolve().name.replace("-", " "), *(row.get(domain, "") for domain in domains)])
    rows = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def main(config: Config) -> None:
    text = table(config.runs)
    Path(config.out).mkdir(parents=True, exist_ok=True)
    Path(config.out, "table.md").write_text(text + "\n", encoding="utf-8")
    say(text)


if __name__ == "__main__":
    run(main, Config, "plot")
