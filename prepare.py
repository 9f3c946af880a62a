"""Turn sources into the files that a run needs, split by prompt.

    python prepare.py --source gsm8k --out runs/gsm8k/data
    torchrun prepare.py --source chats --path mine.jsonl --teacher Qwen/Qwen3-8B --out runs/mine/data

By default sft.jsonl holds each prompt twice, with a thought and without, and direct.jsonl only without.
prompts.jsonl is for dpo_tr.py, and test.jsonl and benchmarks/ are for eval.py.
"""

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import runtime.threads  # noqa: F401

from data import assorted, benchmarks, intents, public, recipes, sources, words
from data.settings import Splitting
from data.sources import Problem
from data.splitting import BothModes, Splitter, sft_pair
from data.teacher import Teacher
from runtime import flags, ranks
from runtime.files import digest, files_in
from runtime.flags import require_positive
from runtime.log import UserError, is_main, require, say
from runtime.outputs import Output, Place, Rules
from runtime.settings import Precision, Preset, Sampling, Writing
from text.chats import prompt_row
from text.overlap import Tests
from text.rows import Row, read_rows, write_rows
from weights import checkpoint

WHOLE = (*sources.TASKS, "gsm8k", "words", "mixed", "assorted")  # sources with their own splits and replies
PARTS = {"assorted": ("gsm8k", "svamp"), "mixed": ("mawps", "clinc150")}  # public sets, each of which takes a --path
SCRATCH = ".pairs"  # a file that is written only to be read again
Files = dict[str, Iterable[Row]]


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Writing, Splitting):
    """Write sft.jsonl, direct.jsonl, prompts.jsonl, test.jsonl and benchmarks, as far as the sources have them."""

    source: tuple[str, ...]
    """tiny, smol, worded, gsm8k, words, mixed or assorted alone. Or any of openthoughts3, r1-distill, ultrafeedback,
    chats, and the benchmarks aime24, aime25, olympiadbench, math500, gsm8k-test, gpqa, ifeval, livecodebench,
    arena-hard and arena-creative."""
    out: str
    """The folder to write to."""
    path: tuple[str, ...] = ()
    """A source's file or folder, as NAME=PATH if there are several sources or parts. Default: from the hub."""
    test_path: str | None = None
    """For gsm8k, its test problems: by default a tenth of --path, or the hub's without one. For words, SVAMP."""
    exclude: tuple[str, ...] = ()
    """Prompts files to keep out of training, beside the benchmarks in --source."""
    start_date: str | None = None
    """For livecodebench: keep the problems from this day on, given as 2024-08-01."""
    end_date: str | None = None
    """For livecodebench: and up to this day, which is included."""
    ratio: float = 1.5
    """For --recipe ratio: reply tokens in thinking rows for each one in direct rows."""
    tokenizer: str | None = None
    """The model whose tokens --ratio counts. Default: a token a byte."""
    max_new_tokens: int = 16384
    """The teacher's longest reply."""
    think_budget: int | None = None
    """After this many tokens of the teacher's thought, close it and let the answer follow."""
    cache: str | None = None
    """The file that keeps the teacher's replies. Runs can share it. Default: OUT/teacher.sqlite."""
    dtype: Precision = "auto"
    """The teacher's precision. auto is bf16 where the hardware has it, and else fp32."""

    def __post_init__(self) -> None:
        require_positive(self, "sft_size", "prompts_size", "test_size", "max_per_prompt")
        require_positive(self, "teacher_batch", "max_new_tokens", "ratio")
        require(not (self.think_budget and self.url), "with --url, put the server's own thinking budget in --request")
        known = [*WHOLE, *public.TRAINING, *benchmarks.HUB]
        require(self.source and set(self.source) <= set(known), f"--source takes {', '.join(known)}")
        for name in set(self.source) & set(WHOLE):
            require(len(self.source) == 1, f"{name} cannot be mixed with other sources")
            require(not (self.teacher or self.exclude) and self.stem, f"{name} takes no teacher, exclusions or filter")
            require(name not in sources.TASKS or not self.path, f"{name} is generated, and takes no path")
        require(self.source in (("gsm8k",), ("words",)) or not self.test_path, "--test-path is for gsm8k and words")
        require(self.recipe == "ratio" or self.ratio == Config.ratio, "--ratio is for --recipe ratio")
        require(self.teacher or not (self.url or self.domains), "--url and --domains need --teacher")
        require(self.paths.get("chats", True), "chats needs --path")
        for day in filter(None, (self.start_date, self.end_date)):
            require(re.fullmatch(r"\d{4}-[01]\d-[0-3]\d", day), f"a date looks like 2024-08-01, not {day}")
            require("livecodebench" in self.source, "--start-date and --end-date are for livecodebench")
        try:
            re.compile(self.skip_sources)
        except re.error as error:
            raise UserError(f"--skip-sources is not a regular expression: {error}") from error

    @property
    def paths(self) -> dict[str, str | None]:
        paths: dict[str, str | None] = dict.fromkeys(PARTS.get(self.source[0], self.source))
        for entry in self.path:
            name, _, path = entry.partition("=")
            if name not in paths or not path:
                require(len(paths) == 1, f"give each path as SOURCE=PATH, for {' or '.join(paths)}, not {entry}")
                name, path = self.source[0], entry
            require(paths[name] is None, f"{name} takes one path, which may be a folder")
            paths[name] = path
        return paths


def problem_pair(problem: Problem) -> BothModes:
    user = {"role": "user", "content": problem.prompt}
    return sft_pair([user], problem.thought, problem.reply, problem.reply, {"domain": problem.domain})


def sft_files(pairs: Iterable[BothModes], config: Config, draft: Path) -> Files:
    """The pairs are made once, as they may be costly, and the other files come from what was written."""

    def written(name: str) -> Iterable[Row]:
        return read_rows(draft / f"{name}.jsonl", dict) if is_main() else []

    if config.recipe == "paired":
        return {"sft": filter(None, chain.from_iterable(pairs)), "direct": islice(written("sft"), 1, None, 2)}
    files: Files = {SCRATCH: ({"think": think, "direct": direct} for think, direct in pairs)}
    made = recipes.files(config.recipe, partial(written, SCRATCH), config.ratio, config.tokenizer)
    return files | {name: rows if is_main() else [] for name, rows in made.items()}


def prompt_rows(name: str, problems: list[Problem]) -> list[Row]:
    rows = ({"prompt": p.prompt, "answer": p.answer, "domain": p.domain} for p in problems)
    return [{"id": f"{name}-{number}"} | row for number, row in enumerate(rows)]


def from_problems(config: Config, draft: Path) -> Files:
    [name], rng = config.source, random.Random(config.seed)
    if name == "assorted":
        return {**assorted.make_prompts(config.paths, config.prompts_size or 240, config.test_size or 120, rng)}
    if name not in sources.TASKS:
        if name == "mixed":
            mawps = words.read_problems(config.paths["mawps"], with_svamp=False)
            whole = intents.added_to(mawps, config.paths["clinc150"])
        elif name == "words":
            whole = words.read_problems(config.paths[name], config.test_path)
        else:
            whole = sources.gsm8k(config.paths[name], config.test_path, rng)
        sft, prompts = whole.sft[: config.sft_size], whole.prompts[: config.prompts_size]
        splits = sources.Splits(sft, prompts, whole.test[: config.test_size], whole.validation)
    else:
        sizes = config.sft_size or 6000, config.prompts_size or 3000, config.test_size or 300
        splits = sources.generate(sources.TASKS[name], *sizes, rng)
    files: Files = {"prompts": prompt_rows("prompt", splits.prompts), "test": prompt_rows("test", splits.test)}
    if splits.validation:
        files["validation"] = prompt_rows("validation", splits.validation)
    return files | sft_files(map(problem_pair, splits.sft), config, draft)


def in_window(rows: Iterator[Row], config: Config) -> Iterator[Row]:
    """LiveCodeBench's rows between the two dates, and any other benchmark's whole."""
    found = False
    for row in rows:
        if (config.start_date or config.end_date) and "hidden_tests" in row:
            require(row.get("contest_date"), f"the problem {row['id']} has no 'contest_date'")
            if not (config.start_date or "") <= row["contest_date"][:10] <= (config.end_date or "9"):
                continue
        found = True
        yield row
    require(found, "no problem lies between --start-date and --end-date")


def from_public(config: Config, draft: Path) -> Files:
    def tests() -> Files:
        """A benchmark on its own is the test file."""
        named = {name: path for name, path in config.paths.items() if name in benchmarks.HUB}
        place = "test" if len(config.source) == 1 else "benchmarks/{}"
        rows = {name: benchmarks.read_benchmark(name, path, config.seed) for name, path in named.items()}
        return {place.format(name): in_window(rows[name], config) for name in rows}

    cache = Path(config.cache or Path(config.out, "teacher.sqlite"))
    training = {name: path for name, path in config.paths.items() if name in public.TRAINING}
    if not training:
        return tests()
    tested = Tests(chain(*tests().values(), *(read_rows(path, prompt_row) for path in config.exclude)))
    for keys in list(tested.runs):  # of another set's chat, the last turn alone is enough
        tested.add(keys[-1:])
    limits = Sampling(max_new_tokens=config.max_new_tokens, think_budget=config.think_budget, seed=config.seed)
    teacher = Teacher(config.teacher, config, cache, replace(limits, dtype=config.dtype)) if config.teacher else None
    splitter = Splitter(training, tested, teacher, config)

    def pairs() -> Iterator[BothModes]:
        yield from splitter.pairs()
        say("\n".join(splitter.report()))

    files = tests() | splitter.prompts()
    if not splitter.sft_sources:
        say("\n".join(splitter.report()))
    return files | (sft_files(pairs(), config, draft) if splitter.sft_sources else {})


def output_of(config: Config) -> Output:
    """A data set on the hub is known by its name. Other sources in the same folder are another output."""

    def contents(path: str | None) -> list[str]:
        if path and Path(path).is_dir():  # it may hold --out, and whatever else
            folder, ours = Path(path).resolve(), Path(config.out).resolve()
            found = [file for file in files_in(folder) if not file.is_relative_to(ours) or folder.is_relative_to(ours)]
            return [digest(file) for file in found if public.is_data(file) and ".sgt" not in file.parts]
        return [digest(path)] if path else []

    inputs: Row = {"path": list(map(contents, config.paths.values())), "test_path": contents(config.test_path)}
    inputs["exclude"] = [digest(path) for path in config.exclude]
    if config.teacher and not config.url:
        inputs["teacher"] = checkpoint.identify(config.teacher)
    if config.tokenizer and config.recipe == "ratio":
        inputs["tokenizer"] = digest(checkpoint.locate(config.tokenizer, ["*.json"]) / "tokenizer.json")
    place = Place.within(Path(config.out), "+".join(["prepare", *config.source]))
    return Output(config, __file__, inputs, place, Rules([]))


@ranks.joined()
def main(config: Config) -> None:
    """Write all the files or none. New data under a trained model would put its training prompts into the test set."""
    output = ranks.once(lambda: output_of(config))
    if output.says_finished():
        return
    with output.claimed(), output.writing() as draft:
        files = from_problems(config, draft) if config.source[0] in WHOLE else from_public(config, draft)
        for name, rows in files.items():
            if is_main():
                write_rows(draft / f"{name}.jsonl", rows)
            else:
                for _ in rows:  # this rank has its share of the teacher's work to do
                    pass
        ranks.once(lambda: (draft / f"{SCRATCH}.jsonl").unlink(missing_ok=True))
    for path in (output.folder / f"{name}.jsonl" for name in files if name != SCRATCH and is_main()):
        with open(path, "rb") as file:
            say(f"{path} has {sum(1 for _ in file)} rows")


def for_preset(preset: str, seed: int) -> None:
    """So that a bare `torchrun sft.py` works. A preset whose paths follow the seed has data for each seed."""
    follows = flags.preset_flags(preset, "prepare", seed=seed) != flags.preset_flags(preset, "prepare")
    main(flags.parse(Config, "prepare", ["--preset", preset, *([f"--seed={seed}"] if follows else [])]))


if __name__ == "__main__":
    flags.run(main, Config)
