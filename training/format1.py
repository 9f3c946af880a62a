"""Opening a run of format 1, whose config.json held only its settings and a few hashes."""

import json
from base64 import b64decode
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graders import ATHENE, parts
from runtime import journal
from runtime.files import digest, write_text
from runtime.outputs import Record


def record(run: Any) -> Record:
    """Whatever format 1 did not note counts as unchanged."""
    old, config = json.loads(run.place.record.read_bytes()), run.config
    identity = {name: old.get(name, getattr(type(config), name, None)) for name in run.asked}
    unstated = "bf16" if torch.cuda.is_available() else "fp32"
    identity |= {"dtype": unstated if config.dtype == "auto" else config.dtype, "switch": "bare"}

    def unchanged(name: str, file: Path, key: str) -> bool:
        if key in old and file.is_file():
            return old[key] == digest(file)
        return Path(old.get(name, "")).resolve() == Path(config.model if name == "model" else reward).resolve()

    reward = getattr(config, "reward", "")
    reward = ATHENE if reward is None else reward
    model, function = Path(config.model), Path(parts(reward)[-1].rpartition(":")[0])
    run_folder = model.parent if model.name == "model" else model
    same = {
        "data": old["data_sha256"] == run.asked["data"],
        "model": unchanged("model", run_folder / "config.json", "model_config_sha256"),
        "reward": unchanged("reward", function, "reward_sha256")
        and old.get("reward", "").partition(".py:")[2] == reward.partition(".py:")[2],
    }
    identity |= {name: run.asked[name] if same.get(name, True) else None for name in run.inputs}
    whole = (run.folder / "model").exists()
    return Record(identity, complete=whole, rounds=old.get("rounds") if whole else None, format=1, version="0.1.0")


def upgrade(run: Any) -> None:
    """Its journals had no checksums, held ids as base64, and knew a reward by the start of its file's hash."""
    mark = json.loads(run.place.record.read_bytes()).get("reward_sha256", "")[:8]
    same_reward = "reward" not in run.fate.changes
    for folder in run.scratch.glob("round-*"):
        replies, rewards = run.journals(int(folder.name.removeprefix("round-")))
        for old, new in [(replies, replies), *([(folder / f"rewards-{mark}", rewards)] if same_reward else [])]:
            for file in sorted(old.glob("[0-9a-f]*.jsonl")):
                lines = [json.loads(line) for line in file.read_text().splitlines(True) if line.endswith("]\n")]
                if new == replies:
                    results = {job: [fields, np.frombuffer(b64decode(ids), "<i4")] for job, (fields, ids) in lines}
                else:
                    results = {job: [{"reward": value} for value in values] for job, values in lines}
                write_text(new / f"upgraded-{file.name}", "".join(journal.line(*item) for item in results.items()))
