"""Turn saved evaluations into tables and figures, and gather them in report.md.

    python plot.py --runs report/hybrid-SFT report/SGT --out report

Every input is read and checked before anything is written.
"""

from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from math import isnan
from pathlib import Path

from report import comparison
from report.saved import Summary, read_curves, read_gaps, read_modes, read_runs
from report.tables import escape, latex, show, table
from runtime import flags
from runtime.files import digest
from runtime.log import require, say
from runtime.outputs import Output
from runtime.settings import Reporting

READ = "summary.json", "rows.jsonl", "metrics.jsonl"
CAPTIONS = {
    "results.md": "Score and think rate by benchmark, in percent.",
    "modes.md": "Score and format errors in each forced mode, in percent, with the commonest kind of error.",
    "table.md": "Score, think rate and mean tokens a reply, by domain.",
    "comparison.md": "Means over seeds, with 95% intervals. A random router chooses between the two forced modes.",
}


@dataclass(frozen=True, kw_only=True)
class Config(Reporting):
    """Write tables, figures and report.md. Give at least one kind of input."""

    runs: tuple[str, ...] = ()
    """Training runs, for their curves, and folders that eval.py wrote, for table.md, comparison.md and their figures.
    The comparison joins folders that differ only in `seedN`. One from --frontier is a curve in frontier.png."""
    against: str | None = None
    """The row of the comparison that the others' differences are from. Default: the first."""
    benchmarks: tuple[str, ...] = ()
    """Such folders, laid out as BENCHMARK/MODEL, for results.md. Those directly in --out are the benchmark `test`."""
    rounds: tuple[str, ...] = ()
    """Evaluations of training runs' held-out replies, for rounds.png and a heat map each."""
    modes: tuple[str, ...] = ()
    """Evaluations in a forced mode, as MODEL/MODE, for modes.md. Models named like linear-0.8 make merges.png."""
    gap: tuple[str, str] | None = None
    """Scored thinking replies, then scored direct replies to the same prompts, for gap.png."""
    out: str
    """The folder to write to."""


def measure_of(runs: dict[str, Summary]) -> str:
    if any(summary.baseline for summary in runs.values()):
        return "win rate"
    return "accuracy" if all(summary.is_share for summary in runs.values()) else "reward"


def domain_table(runs: dict[str, Summary]) -> str:
    def cell(part: Summary) -> str:
        return f"{show(part.score.value, '.2f')} / {show(part.think_rate.value, '.0%')} / {show(part.tokens, '.1f')}"

    cells = {name: {domain: cell(part) for domain, part in runs[name].domains.items()} for name in runs}
    return table(f"{measure_of(runs)} / thinks / tokens", cells)


def results_table(folders: tuple[str, ...], out: str) -> str:
    benchmarks = defaultdict(list)
    for folder in folders:
        parent = Path(folder).resolve().parent
        benchmarks["test" if parent == Path(out).resolve() else parent.name].append(folder)
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for benchmark, group in benchmarks.items():
        for model, summary in read_runs(tuple(group)).items():
            require(not summary.curves, f"{benchmark}/{model} is from --frontier, which has no one score: use --runs")
            score = summary.score
            cell = f"{show(100 * score.value, '.1f')} / {show(100 * summary.think_rate.value, '.0f')}"
            interval = "" if isnan(score.low) else f" ({100 * score.low:.1f}-{100 * score.high:.1f})"
            cells[model][benchmark] = cell + interval
    return table("score / think % (score's 95% interval)", cells)


def modes_table(models: dict[str, dict[str, Summary]]) -> str:
    def cell(run: Summary) -> str:
        kind = f" ({run.commonest_error})" if run.commonest_error else ""
        return f"{show(100 * run.score.value, '.1f')} / {show(100 * run.errors.value, '.1f')}{kind}"

    cells = {model: {f"mode: {mode}": cell(run) for mode, run in runs.items()} for model, runs in models.items()}
    return table("score / format errors", cells)


def output_of(config: Config) -> Output:
    """A folder's last two names are its label, so they count beside its contents."""
    inputs: dict[str, object] = {"gap": [digest(path) for path in config.gap or ()]}
    for flag in ("runs", "benchmarks", "rounds", "modes"):
        folders = [Path(folder).resolve() for folder in getattr(config, flag)]
        files = [[file for name in READ if (file := folder / name).exists()] for folder in folders]
        inputs[flag] = [(found[0].parent.parts[-2:], *map(digest, found)) for found in files]
    return Output(config, __file__, inputs, Path(config.out), "plot", ["report.md"])


def main(config: Config) -> None:
    needs_figures = config.runs or config.rounds or config.gap or config.modes
    require(
        needs_figures or config.benchmarks, "give at least one of --runs, --benchmarks, --rounds, --modes and --gap"
    )
    trained = [folder for folder in config.runs if Path(folder, "metrics.jsonl").exists()]
    evaluated = [folder for folder in config.runs if folder not in trained]
    curves, runs, trainings = read_curves(trained), read_runs(evaluated), read_runs(config.rounds)
    for folder, summary in zip(config.rounds, trainings.values(), strict=True):
        require(summary.rounds, f"{folder} has no rounds: --rounds takes evaluations of a run's held-out replies")
    gaps = read_gaps(*config.gap) if config.gap else []
    tables = {"results.md": results_table(config.benchmarks, config.out)} if config.benchmarks else {}
    if models := read_modes(config.modes):
        tables["modes.md"] = modes_table(models)
    if single := {name: run for name, run in runs.items() if not run.curves}:
        tables["table.md"] = domain_table(single)
    shown, parts, measure = list(tables.values()), {}, measure_of(single)
    paired = [folder for folder, run in zip(evaluated, runs.values(), strict=True) if not run.curves]
    if len({(run.task, run.baseline) for run in single.values()}) > 1:
        say("No comparison.md, as these evaluations differ in their task or baseline.")
    elif methods := comparison.read_methods([folder for folder in paired if Path(folder, "rows.jsonl").exists()]):
        against = config.against or next(iter(methods))
        require(against in methods, f"--against must be one of {', '.join(methods)}")
        parts = comparison.by_part(methods, against)
        cells = [(name, found) for name in parts for found in comparison.cells_of(parts[name], measure, against)]
        tables["comparison.md"] = "\n\n".join(table(*part) for part in cells)
        tables["comparison.tex"] = "\n\n".join(latex(*part) for part in cells)
        if any(len(method.seeds) > 1 for method in methods.values()):
            shown = [table(name, found) for name, found in cells if name == "all"]

    output, can_draw = output_of(config), find_spec("matplotlib")
    if not output.says_finished():
        with output.claimed(), output.writing(complete=bool(can_draw or not needs_figures)) as draft:
            report = ["# Report"]
            for name, text in tables.items():
                (draft / name).write_text(text + "\n", encoding="utf-8")
                report += [text, CAPTIONS[name]] if name in CAPTIONS else []
            if can_draw:
                from report import figures

                pictures = [*figures.pictures(runs, trainings, gaps, models), *figures.of_training(curves)]
                for picture in [*pictures, *figures.of_comparison(parts, measure)]:
                    picture.figure.savefig(draft / picture.file, dpi=150)
                    report += [f"![{escape(picture.file)}]({picture.file})", escape(picture.caption)]
                    say(str(Path(config.out, picture.file)))
            (draft / "report.md").write_text("\n\n".join(report) + "\n", encoding="utf-8")
    for text in shown:
        say("\n" + text)
    require(can_draw or not needs_figures, "figures need matplotlib: pip install matplotlib")


if __name__ == "__main__":
    flags.run(main, Config)
