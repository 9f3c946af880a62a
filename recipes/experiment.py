"""What train.sh runs: check a preset before any long work, and then start one of the shell recipes beside this file."""

import os
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from graders import ATHENE, sandbox
from report.judging import probe
from runtime import flags
from runtime.log import require, say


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
    """For --compare: thinking budgets, in tokens, to set the methods against."""

    def __post_init__(self) -> None:
        require(not self.compare or (self.seed is None and not self.full), "--compare takes --seeds, and no --full")
        require(self.seeds and len(set(self.seeds)) == len(self.seeds), "--seeds needs numbers that differ")


def variables(config: Config) -> dict[str, str]:
    """What the recipes need to know of the flags and the preset."""

    def settings(command: str, data: str = "-") -> Any:
        given = ["--out=-"] if command == "prepare" else ["--out=-", "--model=-", f"--data={data}"]
        return flags.parse(import_module(command).Config, command, [f"--preset={config.preset}", *given])

    tables, default = flags.read_preset(config.preset), flags.runs_folder(Path(config.preset).stem, config.seed)
    out = Path(config.out or (f"{default}-comparison" if config.compare else default))
    for command in tables.keys() & {"prepare", "sft", "grpo", "switch"}:
        settings(command)
    benchmarks = [name for name, value in tables.get("eval", {}).items() if isinstance(value, dict) and config.full]
    dpo, evaluations = settings("dpo_tr"), [settings("eval", f"benchmarks/{name}.jsonl") for name in ["", *benchmarks]]
    judged = evaluations[0].task == "judge"
    require("sft" in tables or not (config.full or judged), "--full and judged win rates need an [sft] table")
    missing = {"sft", "dpo_tr", "grpo", "switch", "eval"} - tables.keys() if config.compare else ()
    require(not missing, f"--compare needs these tables in its preset: {', '.join(sorted(missing))}")
    if any(evaluation.task == "code" for evaluation in evaluations):
        sandbox.probe()
    if judged and evaluations[0].url:
        tests, curves = settings("prepare").test_size or 4200, len({*config.alphas, dpo.alpha}) * (dpo.rounds + 1)
        replies = 8 * tests + curves * min(tests, dpo.held_out_size) if config.full else 5 * tests
        requests = 2 * replies * evaluations[0].k  # each pair is judged in both orders
        say(f"This will send about {requests:,} requests to {evaluations[0].url}, and more for any judged benchmarks.")
        say("They may be billed to you. The first are sent now, as a check, and the rest once all training is done.")
    for judge in {(e.url, e.judge, e.request): e for e in evaluations if e.task == "judge" and e.url}.values():
        if not (out / "report/report.md").exists():
            probe(judge.judge, judge, judge.judge_prompt)

    hybrid = out / "sft" if "sft" in tables else tables.get("dpo_tr", tables.get("switch", {})).get("model")
    values = {"PYTHON": sys.executable, "GPUS": torch.cuda.device_count(), "PRESET": config.preset, "OUT": out}
    values |= {
        "TABLES": " ".join(tables),
        "HYBRID": hybrid,
        "REWARD": dpo.reward or ATHENE,
        "BENCHMARKS": " ".join(benchmarks),
        "BUDGETS": " ".join(map(str, config.budgets)),
    }
    values |= {"ALPHA": f"{dpo.alpha:g}", "ALPHAS": " ".join(f"{a:g}" for a in sorted({*config.alphas, dpo.alpha}))}
    values |= {"SEED": config.seed, "SEEDS": " ".join(map(str, config.seeds)), "FULL": config.full, "JUDGED": judged}
    return {name: "" if value is None or value is False else str(value) for name, value in values.items()}


def main(config: Config) -> None:
    recipe = Path(__file__).with_name("compare.sh" if config.compare else "train.sh")
    os.execvpe("bash", ["bash", str(recipe)], os.environ | variables(config))


if __name__ == "__main__":
    flags.run(main, Config)
