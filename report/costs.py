"""What training runs and switches cost."""

import json
from operator import itemgetter
from pathlib import Path

import numpy as np

from report.tables import table
from text.rows import grouped, read_rows


def cost(folder: Path) -> tuple[float, float]:
    """Replies sampled, and seconds spent. A round that was resumed has no time, and counts as the others' mean."""
    summary = folder / "summary.json"
    if summary.exists():
        return itemgetter("replies", "seconds")(json.loads(summary.read_bytes()))
    rounds = list(read_rows(folder / "metrics.jsonl", dict))
    seconds = [sum(row[f"{phase}_seconds"] or np.nan for phase in ("sample", "reward", "update")) for row in rounds]
    before = rounds[0].get("baseline_seconds") or 0
    return sum(row["replies"] for row in rounds), before + len(rounds) * np.nanmean(seconds)


def table_of(folders: list[Path]) -> str:
    """Namesakes are averaged."""
    runs = grouped((folder for folder in folders if (folder / "model").exists()), lambda folder: folder.name)
    means = {name: np.mean(list(map(cost, alike)), axis=0) for name, alike in runs.items()}
    cells = {name: {"replies": f"{mean[0]:,.0f}", "minutes": f"{mean[1] / 60:.1f}"} for name, mean in means.items()}
    return table("cost of a run", cells)
