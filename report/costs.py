"""`python -m report.costs FOLDER...` prints what training runs and switches cost. Namesakes are averaged."""

import json
import sys
from pathlib import Path

import numpy as np

from report.tables import table
from text.rows import grouped, read_rows


def cost(folder: Path) -> tuple[float, float]:
    """Replies sampled, and seconds spent. A round that was resumed has no time, and counts as the others' mean."""
    summary = folder / "summary.json"
    parts = [json.loads(summary.read_bytes())] if summary.exists() else list(read_rows(folder / "metrics.jsonl", dict))
    return sum(part["replies"] for part in parts), len(parts) * np.nanmean([p["seconds"] or np.nan for p in parts])


if __name__ == "__main__":
    runs = grouped((Path(name) for name in sys.argv[1:] if Path(name, "model").exists()), lambda folder: folder.name)
    means = {name: np.mean(list(map(cost, folders)), axis=0) for name, folders in runs.items()}
    cells = {name: {"replies": f"{mean[0]:,.0f}", "minutes": f"{mean[1] / 60:.1f}"} for name, mean in means.items()}
    print("\n" + table("cost of a run", cells))
