"""The mode-selection study: when the user picks the mode, which way of training makes the model obey?

    python study.py --preset smol

It trains a model by each of four data recipes and one for each mode alone, merges those two at
several ratios, and picks the best ratio on validation prompts. Then it tests on the other prompts,
and on prompts from outside the training domain.
"""

import json
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import runtime.threads  # noqa: F401

from data.benchmarks import TASKS
from data.recipes import MODES
from graders import GRADERS, gradable
from prepare import WHOLE
from recipes.pipeline import Pipeline
from runtime import flags
from runtime.flags import read_preset, require_positive, runs_folder
from runtime.log import describe, optional_import, require, say
from text.overlap import Tests
from text.rows import Row, read_rows, write_rows
from weights import checkpoint

RECIPES = ("paired", "combined", "ratio", "sequential")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Compare four data recipes and merging, by score and format errors in each mode."""

    preset: str = "tiny"
    """tiny, smol, modes or a TOML file of settings."""
    out: str | None = None
    """The folder to write to. Default: runs/PRESET/study."""
    benchmark: str | None = None
    """SOURCE or SOURCE=PATH, halved into validation and test prompts. Default: the preset's own prompts."""
    outside: tuple[str, ...] = ()
    """Such sources from outside the training domain."""
    size: int | None = None
    """At most this many prompts in each evaluation."""
    sft_size: int | None = None
    """Prompts to train on. Default: the preset's."""
    shares: tuple[float, ...] = (0.5, 0.6, 0.7, 0.8, 0.9)
    """The thinking model's shares of a merge."""
    method: str = "linear"
    """How merge.py merges: linear, ties or hc-smoe."""
    seed: int | None = None
    """Another seed for every stage."""

    def __post_init__(self) -> None:
        require_positive(self, "size", "sft_size")
        require(self.shares and all(0 <= share <= 1 for share in self.shares), "--shares lie between 0 and 1")
        require(self.method in ("linear", "ties", "hc-smoe"), "--method takes linear, ties or hc-smoe")
        for entry in filter(None, (self.benchmark, *self.outside)):
            require(entry.partition("=")[0] in TASKS, f"--benchmark and --outside take {', '.join(TASKS)}")


class Study:
    def __init__(self, config: Config) -> None:
        self.config, self.out = config, Path(config.out or runs_folder(Path(config.preset).stem, config.seed) / "study")
        self.tables = read_preset(config.preset)
        self.base: str = self.tables.get("sft", {}).get("model", "")
        optional_import("seaborn", "the study's figure")
        require(config.method == "linear" or self.base != "random", "only a linear merge suits the toy model")
        require(config.method != "hc-smoe" or checkpoint.read(self.base).config.num_experts, "hc-smoe needs experts")
        self.run = Pipeline(config.preset, config.seed).run
        self.tests: dict[str, dict[str, object]] = {}  # by name, the flags for eval.py

    def fetch(self, entry: str) -> Path:
        name, _, path = entry.partition("=")
        given = {"preset": None, "source": name} | ({"path": path} if path else {})
        self.run("prepare", self.out / "data" / name, **given)
        return self.out / "data" / name / "test.jsonl"

    def add_tests(self, rows: list[Row], names: list[str], task: str) -> None:
        """Deal the prompts at random between the names."""
        random.Random(self.config.seed or 0).shuffle(rows)
        for start, name in enumerate(names):
            path, part = self.out / "data" / f"{name}.jsonl", rows[start :: len(names)][: self.config.size]
            if not path.exists():
                write_rows(path, part)
            require(list(read_rows(path, dict)) == part, f"{path} holds other prompts: choose another --out")
            self.tests[name] = {"data": path, "task": task}

    def prepare(self) -> None:
        data, whole = self.out / "data", self.tables.get("prepare", {}).get("source") in WHOLE
        outside = [self.fetch(entry) for entry in self.config.outside]
        benchmark = [self.fetch(self.config.benchmark)] if self.config.benchmark else []
        shared = {} if whole else {"exclude": benchmark + outside, "cache": data / "teacher.sqlite"}
        for recipe in (*RECIPES, *MODES):
            self.run("prepare", data / recipe, recipe=recipe, sft_size=self.config.sft_size, **shared)
        # The generated tasks have so few easy problems that they repeat them in every file.
        trained = Tests(read_rows(data / "paired/direct.jsonl", dict))

        def unseen(task: str, *files: Path) -> list[Row]:
            rows = (row for file in files for row in read_rows(file, partial(gradable, task)))
            return [row for row in rows if not trained.holds(row)]

        task = TASKS[benchmark[0].parent.name] if benchmark else self.tables.get("eval", {}).get("task", "")
        require(task in GRADERS, "the study needs --benchmark, or a preset whose [eval] task is a rule")
        files = benchmark or [data / "paired/test.jsonl", data / "paired/prompts.jsonl"]
        self.add_tests(unseen(task, *files), ["validation", "test"], task)
        for file in outside:
            self.add_tests(unseen(TASKS[file.parent.name], file), [file.parent.name], TASKS[file.parent.name])

    def train(self) -> None:
        def sft(name: str, data: str, **flags: object) -> None:
            self.run("sft", self.out / name, data=self.out / "data" / data, switch="bare", learn_switch=False, **flags)

        for name in ("paired", "combined", "ratio", *MODES):
            sft(name, f"{name}/sft.jsonl")
        sft("sequential-1", "sequential/sft.jsonl")
        sft("sequential", "sequential/sft-2.jsonl", model=self.out / "sequential-1")

    def merge(self, share: float) -> str:
        method, name = self.config.method, f"{self.config.method}-{share:g}"
        needs: dict[str, Row] = {"ties": {"base": self.base}, "hc-smoe": {"data": self.out / "data/paired/sft.jsonl"}}
        flags = {"models": [self.out / mode for mode in MODES], "weights": [share, round(1 - share, 9)]}
        self.run("merge", self.out / name, method=method, **flags, **needs.get(method, {}))
        return name

    def evaluate(self, test: str, models: list[str]) -> list[Path]:
        folders = [self.out / "report" / test / model / mode for model in models for mode in MODES]
        for folder in folders:
            self.run("eval", folder, model=self.out / folder.parent.name, mode=folder.name, **self.tests[test])
        return folders


def merit(folder: Path) -> float:
    """A model's score less its format errors, summed over the two modes."""
    summaries = [json.loads((folder / mode / "summary.json").read_bytes()) for mode in MODES]
    return sum(summary["score"] - summary["format_error_rate"] for summary in summaries)


def main(config: Config) -> None:
    study = Study(config)
    study.prepare()
    study.train()
    report, merges = study.out / "report", [study.merge(share) for share in config.shares]
    study.run("plot", report / "validation", modes=study.evaluate("validation", merges))
    merits = {name: merit(report / "validation" / name) for name in merges}
    best = max(merits, key=merits.__getitem__)
    say(f"Score less format errors on the validation prompts: {describe(merits)}. Testing {best}.")
    for test in [name for name in study.tests if name != "validation"]:
        models = [*(RECIPES if test == "test" else ["paired"]), *MODES, best]
        study.run("plot", report / test, modes=study.evaluate(test, models))


if __name__ == "__main__":
    flags.run(main, Config)
