"""The flags of train.sh, and what its recipes need to know of a preset. All is checked before any long work."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from graders import parts, sandbox
from recipes.pipeline import Pipeline
from report.judging import probe
from runtime import flags
from runtime.log import optional_import, require, say
from text.rows import Row

PACKAGES = {"math": "math_verify", "agree": "math_verify", "ifeval": "langdetect"}  # that a reward needs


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
    """The values that --full and --compare train beside the preset's own."""
    seed: int | None = None
    """Another seed for every stage."""
    compare: bool = False
    """Compare DPO-tr with AdaptThink and switch.py over --seeds, in runs/PRESET-comparison."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """The seeds of --compare."""
    budgets: tuple[int, ...] = ()
    """Thinking budgets, in tokens, to set the methods against."""
    judge: str | None = None
    """The model that judges every win rate, in place of the preset's."""
    judge_url: str | None = None
    """Its server, in place of the preset's."""
    judge_key_variable: str | None = None
    """The environment variable that holds that server's key."""
    plan: bool = False
    """Print every command, and run and write nothing."""

    def __post_init__(self) -> None:
        require(not self.compare or (self.seed is None and not self.full), "--compare takes --seeds, and no --full")
        require(self.seeds and len(set(self.seeds)) == len(self.seeds), "--seeds needs numbers that differ")


class Setup:
    def __init__(self, config: Config) -> None:
        self.config, self.tables = config, flags.read_preset(config.preset)
        default = flags.runs_folder(Path(config.preset).stem, config.seed)
        self.out = Path(config.out or (f"{default}-comparison" if config.compare else default))
        self.data, self.report = self.out / "data", self.out / "report"
        self.pipeline = Pipeline(config.preset, config.seed, config.plan)
        self.judge = {"judge": config.judge, "url": config.judge_url, "key_variable": config.judge_key_variable}
        self.dpo = self.settings("dpo_tr")
        self.alphas = sorted({*config.alphas, self.dpo.alpha})

    def settings(self, command: str, data: str = "-", **more: object) -> Any:
        """A command's Config under the preset. A recipe names its commands, so one that a fork deleted shows here."""
        require((flags.ROOT / f"{command}.py").exists(), f"the preset has a table for {command}.py, which is not here")
        given: Row = {"preset": self.config.preset, "out": "-"} | (
            {} if command == "prepare" else {"model": "-", "data": data}
        )
        given |= {name: value for name, value in more.items() if value is not None}
        return flags.parse(resolve_name(f"{command}:Config"), command, flags.flags_of(given))

    @cached_property
    def evaluations(self) -> dict[str, Any]:
        """eval.py's settings for the test prompts, under "", and with --full for each benchmark."""
        names = [name for name, value in self.tables.get("eval", {}).items() if isinstance(value, dict)]
        names = ["", *names] if self.config.full else [""]
        return {name: self.settings("eval", f"benchmarks/{name}.jsonl", **self.judge) for name in names}

    def judge_of(self, benchmark: str = "") -> Row:
        """The flags that name the user's judge, if this is judged at all."""
        return self.judge if self.evaluations[benchmark].task == "judge" else {}

    def check_preset(self) -> None:
        config, judged = self.config, self.evaluations[""].task == "judge"
        require("sft" in self.tables or not (config.full or judged), "--full and judged win rates need an [sft] table")
        missing = {"sft", "dpo_tr", "grpo", "switch", "eval"} - self.tables.keys() if config.compare else ()
        require(not missing, f"--compare needs these tables in its preset: {', '.join(sorted(missing))}")
        for command in ["prepare", "sft", "switch", *(["grpo"] if config.compare else [])]:
            if self.has(command):
                self.settings(command)

    def has(self, command: str) -> bool:
        return command in self.tables and (self.config.compare or (flags.ROOT / f"{command}.py").exists())

    def check_machine(self) -> None:
        """A missing package, sandbox, key or judge must not show only after days of training."""
        optional_import("seaborn", "the report")
        rewards = [table.get("reward") or "" for table in self.tables.values()]
        rules = {part for name in (*rewards, *(e.task for e in self.evaluations.values())) for part in parts(name)}
        for rule in sorted(rules & PACKAGES.keys()):
            optional_import(PACKAGES[rule], f"the grader {rule}")
        if "code" in rules:
            sandbox.probe()
        for judge in {(e.url, e.judge, e.request): e for e in self.evaluations.values() if e.task == "judge"}.values():
            if judge.url and judge.key() and not (self.report / "report.md").exists():
                probe(judge.judge, judge, judge.judge_prompt)

    def announce_requests(self) -> None:
        test, dpo = self.evaluations[""], self.dpo
        if test.task == "judge" and test.url:
            tests, curves = self.settings("prepare").test_size or 4200, len(self.alphas) * (dpo.rounds + 1)
            replies = (
                (7 + len(self.alphas)) * tests + curves * min(tests, dpo.held_out_size)
                if self.config.full
                else 5 * tests
            )
            requests = 2 * replies * test.k  # each pair is judged in both orders
            say(f"This will send about {requests:,} requests to {test.url}, and more for any judged benchmarks.")
            say("They may be billed to you. The first are sent at once, as a check, and the rest after all training.")

    def held_out_replies(self, run: Path) -> list[Path]:
        return [run / f"held-out/round-{number}.jsonl" for number in range(self.dpo.rounds + 1)]
