"""Turn saved evaluations into tables and figures, and gather them in report.md.

    python plot.py --runs report/hybrid-SFT report/SGT --out report

Every input is read and checked before anything is written.
"""

from dataclasses import dataclass
from pathlib import Path

from report.tables import escape
from runtime import flags
from runtime.files import digest
from runtime.log import optional_import, require, say
from runtime.outputs import Output, Place, Rules
from runtime.settings import Reporting

READ = "summary.json", "rows.jsonl", "metrics.jsonl", "updates.jsonl"


@dataclass(frozen=True, kw_only=True)
class Config(Reporting):
    """Write tables, figures and report.md. Give at least one kind of input."""

    runs: tuple[str, ...] = ()
    """Training runs, finished or not, for their curves, and folders that eval.py wrote, for table.md, comparison.md and
    their figures. Evaluations that differ only in `seedN` are averaged. One from --frontier is in frontier.png."""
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


def is_training_run(folder: str) -> bool:
    return Path(folder, "metrics.jsonl").exists()


def output_of(config: Config) -> Output:
    """A folder's last two names are its label, so they count beside its contents."""
    inputs: dict[str, object] = {"gap": [digest(path) for path in config.gap or ()]}
    for flag in ("runs", "benchmarks", "rounds", "modes"):
        folders = [Path(folder).resolve() for folder in getattr(config, flag)]
        files = [[file for name in READ if (file := folder / name).exists()] for folder in folders]
        inputs[flag] = [(found[0].parent.parts[-2:], *map(digest, found)) for found in files]
    rules = Rules(["report.md"], live=["runs"] if any(map(is_training_run, config.runs)) else [])
    return Output(config, __file__, inputs, Place.within(Path(config.out), "plot"), rules)


def main(config: Config) -> None:
    given = config.runs or config.benchmarks or config.rounds or config.modes or config.gap
    require(given, "give at least one of --runs, --benchmarks, --rounds, --modes and --gap")
    optional_import("seaborn", "plot.py")  # which brings pandas and matplotlib
    from report import pages

    trained = list(filter(is_training_run, config.runs))
    evaluated = [folder for folder in config.runs if folder not in trained]
    made = [
        *(pages.of_benchmarks(config.benchmarks, config.out) if config.benchmarks else ()),
        *(pages.of_modes(config.modes) if config.modes else ()),
        *pages.of_evaluations(evaluated, config.against),
        *(pages.of_rounds(config.rounds) if config.rounds else ()),
        *(pages.of_gap(config.gap) if config.gap else ()),
        *pages.of_training(trained),
    ]
    output = output_of(config)
    if not output.says_finished():
        with output.claimed(), output.writing() as draft:
            tables, figures = ["# Report"], []
            for page in made:
                if isinstance(page.content, str):
                    (draft / page.file).write_text(page.content + "\n", encoding="utf-8")
                    tables += [page.content, page.caption] if page.caption else []
                else:
                    page.content.savefig(draft / page.file, dpi=150)
                    page.content.savefig((draft / page.file).with_suffix(".pdf"), metadata={"CreationDate": None})
                    figures += [f"![{escape(page.file)}]({page.file})", escape(page.caption)]
                    say(str(Path(config.out, page.file)))
            (draft / "report.md").write_text("\n\n".join(tables + figures) + "\n", encoding="utf-8")
    brief = [page.brief for page in made if page.brief]
    whole = [str(page.content) for page in made if page.file in ("results.md", "modes.md", "table.md")]
    for text in brief or whole:
        say("\n" + text)


if __name__ == "__main__":
    flags.run(main, Config)
