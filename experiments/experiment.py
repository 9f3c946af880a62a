"""Run a preset's stages in order, each as the command that it prints, on every GPU there is.

The short run is data, hybrid SFT, SGT, the switch and a report. The full one adds the paper's two direct
models, its sweep of alpha, its benchmarks and its figures. A finished stage is skipped. An
evaluation or report whose inputs have changed is made again, and a model never is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from experiments.comparison import Comparison
from experiments.stages import FORCED, Stage, Stages, set_aside_format_1
from graders import sandbox
from report.judging import probe
from runtime import flags
from runtime.flags import read_preset, runs_folder
from runtime.log import require

MODELS = {"direct-SFT": "direct-sft", "hybrid-SFT": "sft", "direct-DPO": "direct-dpo", "SGT": "sgt"}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Train and evaluate, from data to figures."""

    preset: str = "tiny"
    """The name of a file in presets/, or a TOML file of your own."""
    out: str | None = None
    """The folder to write to. Default: runs/PRESET, or runs/PRESET-seedN."""
    full: bool = False
    """Compare all four models, sweep alpha, and draw every figure."""
    alphas: tuple[float, ...] = (0, 1.2, 2)
    """The values that --full trains beside the preset's own."""
    seed: int | None = None
    """Another seed for every stage."""
    compare: bool = False
    """Compare DPO-tr with AdaptThink and switch.py over --seeds, in runs/PRESET-comparison."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """The seeds of --compare."""

    def __post_init__(self) -> None:
        require(not self.compare or (self.seed is None and not self.full), "--compare takes --seeds, and no --full")
        require(self.seeds and len(set(self.seeds)) == len(self.seeds), "--seeds needs numbers that differ")


class Experiment:
    def __init__(self, config: Config) -> None:
        self.config, self.out = config, Path(config.out or runs_folder(Path(config.preset).stem, config.seed))
        self.data, self.report = self.out / "data", self.out / "report"
        self.test, self.tables = self.data / "test.jsonl", read_preset(config.preset)
        self.evals = self.tables.get("eval", {})
        # A preset with no SFT starts from the hybrid model that its [dpo_tr] names.
        self.hybrid = self.out / "sft" if "sft" in self.tables else self.tables.get("dpo_tr", {}).get("model")
        needs_sft = config.full or self.evals.get("task") == "judge"
        require("sft" in self.tables or not needs_sft, "--full and judged win rates need a preset with an [sft] table")
        self.stage = Stages(config.preset, config.seed).make
        self.sgt = self.dpo("sgt", self.hybrid)

    def dpo(self, name: str, model: object, **given: object) -> Stage:
        files: dict[str, object] = {"model": model, "data": self.data / "prompts.jsonl"}
        return self.stage("dpo_tr", self.out / name, **{**files, **(given or {"held_out": self.test})})

    def sweep(self) -> dict[float, Stage]:
        others = {
            a: self.dpo(f"sweep/alpha{a:g}", self.hybrid, alpha=a, held_out=self.test) for a in self.config.alphas
        }
        return dict(sorted((others | {self.sgt.config.alpha: self.sgt}).items()))

    def stages(self) -> Iterator[Stage]:
        """All the training comes first, so that a judge that is down keeps no GPU idle."""
        full, judged = self.config.full, self.evals.get("task") == "judge"
        yield self.stage("prepare", self.data)
        if "sft" in self.tables:
            yield self.stage("sft", self.out / "sft", data=self.data / "sft.jsonl")
        yield self.sgt
        if "switch" in self.tables:
            yield self.stage("switch", self.out / "switch", model=self.hybrid, data=self.data / "prompts.jsonl")
        if full or judged:
            yield self.stage("sft", self.out / "direct-sft", data=self.data / "direct.jsonl")
        if full:
            yield self.dpo("direct-dpo", self.out / "direct-sft", alpha=0, balanced=False)
            yield from (stage for stage in self.sweep().values() if stage is not self.sgt)

        on_test: dict[str, object] = {"data": self.test}
        if judged:  # the table's win rates are against Direct SFT
            on_test["baseline"] = baseline = self.report / "direct-SFT.jsonl"
            yield self.stage("sample", baseline, model=self.out / "direct-sft", data=self.test)
        names = [
            *(["direct-SFT", "direct-DPO"] if full else []),
            *(["hybrid-SFT"] if "sft" in self.tables else []),
            *FORCED,
            "SGT",
        ]
        names += ["switch"] if "switch" in self.tables else []
        for name in names:
            model, mode = self.hybrid if name in FORCED else self.out / MODELS.get(name, name), FORCED.get(name, "auto")
            source = {"responses": baseline} if judged and name == "direct-SFT" else {"model": model, "mode": mode}
            yield self.stage("eval", self.report / name, **source, **on_test)
        shown = {"runs": [self.report / name for name in names]}
        if full:
            yield from self.figures(shown)
            yield from self.benchmarks(shown)
        yield self.stage("plot", self.report, **shown)

    def figures(self, shown: dict[str, list[Path]]) -> Iterator[Stage]:
        """The figures' win rates are against Direct DPO."""
        report = self.report
        shown["gap"] = [report / name / "scored.jsonl" for name in FORCED]
        for scored in shown["gap"]:
            yield self.stage("reward", scored, data=scored.with_name("rows.jsonl"), reward=self.sgt.config.reward)

        versus = {"task": "judge", "data": self.test, "baseline": report / "direct-DPO/rows.jsonl"}
        duels = [report / "against-direct-DPO" / name for name in ("hybrid-SFT", "SGT")]
        for duel in duels:
            yield self.stage("eval", duel, responses=report / duel.name / "rows.jsonl", **versus)
        yield self.stage("plot", duels[0].parent, runs=duels)

        shown["rounds"] = []
        for alpha, training in self.sweep().items():
            rounds = [f"{training.config.out}/held-out/round-{n}.jsonl" for n in range(training.config.rounds + 1)]
            shown["rounds"].append(report / f"rounds/alpha{alpha:g}")
            yield self.stage("eval", shown["rounds"][-1], responses=rounds, **versus)

    def benchmarks(self, shown: dict[str, list[Path]]) -> Iterator[Stage]:
        """Each table inside the preset's [eval] is one, and is named after its source."""
        shown["benchmarks"] = [self.report / name for name in MODELS]
        for benchmark, settings in self.evals.items():
            if isinstance(settings, dict):
                given = {"data": self.data / f"benchmarks/{benchmark}.jsonl"} | settings
                for name, model in MODELS.items():
                    shown["benchmarks"].append(self.report / benchmark / name)
                    yield self.stage("eval", shown["benchmarks"][-1], model=self.out / model, **given)


def compare(config: Config) -> None:
    missing = {"sft", "dpo_tr", "grpo", "switch", "eval"} - read_preset(config.preset).keys()
    require(not missing, f"--compare needs these tables in its preset: {', '.join(sorted(missing))}")
    out = Path(config.out or f"{runs_folder(Path(config.preset).stem, None)}-comparison")
    comparison = Comparison(config.preset, out, config.seeds)
    for stage in list(comparison.stages()):
        stage.run()
    comparison.show_costs()


def main(config: Config) -> None:
    if config.compare:
        return compare(config)
    experiment = Experiment(config)
    stages = list(experiment.stages())  # every stage's flags are checked before the first one runs
    if any(getattr(stage.config, "task", None) == "code" for stage in stages):
        sandbox.probe()
    set_aside_format_1(experiment.report)
    due = [
        stage.config
        for stage in stages
        if stage.script == "eval" and not Path(stage.config.out, "summary.json").exists()
    ]
    for judged in {(c.url, c.judge, c.request): c for c in due if c.task == "judge" and c.url}.values():
        probe(judged.judge, judged, judged.judge_prompt)
    for stage in stages:
        stage.run()


if __name__ == "__main__":
    flags.run(main, Config)
