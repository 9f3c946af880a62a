"""From the command line to `main(config)`: a dataclass's defaults, then a preset, then flags.

A preset is a TOML file with one table for each command. A copy of a trainer reads the table that its Config's
`table` names, unless it has one of its own. A table's entries become flags that are placed
before the user's own, so both pass the same checks and the user's win.
"""

import argparse
import io
import os
import re
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from runtime import ranks
from runtime.log import Stopped, UserError, require, say

ROOT = Path(__file__).parent.parent
INPUTS = ["model", "models", "base", "teacher", "tokenizer", "reward", "task", "judge", "judge_prompt", "data"]
INPUTS += ["held_out", "responses", "baseline", "path", "test_path", "exclude", "samples"]


def input_paths(config: object) -> list[Path]:
    """The files and folders that a command reads, including those in SOURCE=PATH and math,file.py:function."""
    values = [getattr(config, name, None) or () for name in INPUTS]
    texts = [text for value in values for text in ([value] if isinstance(value, str) else value)]
    forms = [form for text in texts for form in (text, re.sub(r"^([\w-]+[=,] *)+|:\w+$", "", text))]
    return [Path(form) for form in forms if os.path.exists(form)]


def with_home(value: Any) -> Any:
    """No shell expands the ~ in a preset, in --out=~/x or in SOURCE=~/x."""
    if isinstance(value, list | tuple):
        return type(value)(map(with_home, value))
    if isinstance(value, str):
        return re.sub(r"^((?:[\w-]+[=,] *)*)~(?=/|$)", lambda start: start[1] + str(Path.home()), value)
    return value


def read_preset(preset: str, command: str = "") -> dict[str, dict[str, Any]]:
    names = sorted(path.stem for path in ROOT.glob("presets/*.toml"))
    path = ROOT / f"presets/{preset}.toml" if preset in names else Path(preset).expanduser()
    require(path.is_file(), f"no preset {preset}: give {', '.join(names)} or a .toml file")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error
    # A fork may have added commands, or deleted some that our own presets have tables for.
    commands = {command, *(file.stem for folder in (ROOT, Path()) for file in folder.glob("*.py"))}
    presets = "\n".join(ours.read_text() for ours in ROOT.glob("presets/*.toml"))
    for name, table in tables.items():
        known = isinstance(table, dict) and (name in commands or f"\n[{name}]" in presets)
        require(known, f"{path}: '{name}' is not a command's table, such as [sft] or [dpo_tr]")
    return tables


def flags_of(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        else:
            flags.append(f"--{name}={value}")
    return flags


def runs_folder(name: str, seed: int | None) -> Path:
    """runs/NAME for seed 0, and runs/NAME-seedN for any other."""
    return Path("runs", f"{name.removesuffix(f'-seed{seed}')}-seed{seed}" if seed else name)


def is_on(name: str, argv: Collection[str]) -> bool:
    """Is this flag given, and not as 0 or --no-NAME? The last mention counts."""
    mentions = re.findall(rf"--(no-)?{re.escape(name)}(?:[= ](0)\b(?!\.))?(?= |=|$)", " ".join(argv).replace("_", "-"))
    return bool(mentions) and not any(mentions[-1])


def preset_flags(preset: str, command: str, argv: Collection[str] = (), seed: int | None = None) -> list[str]:
    """A table inside a command's applies when the flag of its name is given, or the benchmark of its name."""
    table = read_preset(preset, command).get(command, {})
    flags = flags_of({key: value for key, value in table.items() if not isinstance(value, dict)})
    for key, inner in table.items():
        if isinstance(inner, dict) and (is_on(key, argv) or any(w.endswith(f"benchmarks/{key}.jsonl") for w in argv)):
            flags += flags_of(inner)
    # Another seed has its own data and SFT run. Until it does, later commands use those of seed 0.
    usual, own = (runs_folder(Path(preset).stem, number) for number in (0, seed))
    if command in ("prepare", "sft") or (own / "sft").exists():
        return [flag.replace(f"={usual}/", f"={own}/") for flag in flags]
    return flags


def parse(cls: Any, command: str, argv: list[str]) -> Any:
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--preset", "--model", "--seed"):
        peek.add_argument(name, nargs="?")
    peek.add_argument("--responses", nargs="*")
    peek.add_argument("--help", "-h", action="store_true")
    given, _ = peek.parse_known_args(argv)
    preset = given.preset or getattr(cls, "preset", None)
    is_named = preset or given.model or given.responses or given.help
    if {"model", "preset"} <= cls.__dataclass_fields__.keys() and not is_named:
        preset = "tiny"
        say("No --model or --preset given: using the tiny preset.")
    seed = int(given.seed) if re.fullmatch(r"-?\d+", given.seed or "") else None
    table = command if not preset or command in read_preset(preset, command) else getattr(cls, "table", command)
    flags = [f"--preset={preset}", *preset_flags(preset, table, argv, seed)] if preset else []
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            config = tyro.cli(cls, args=flags + argv, prog=f"{command}.py")
    except SystemExit as stop:  # tyro draws its errors in a box; keep the words
        require(not stop.code, re.sub(r"[\u2500-\u257f]|\x1b\[[\d;]*m", "", complaint.getvalue()))
        raise
    return replace(config, **{name: with_home(value) for name, value in vars(config).items()})


def run(main: Callable[[Any], None], cls: Any) -> None:
    """Call `main` with the command line as a `cls`. A user's mistake ends in one line, with no traceback."""
    try:
        main(parse(cls, Path(sys.argv[0]).stem, sys.argv[1:]))
    except (UserError, OSError) as error:
        print("error: " + " ".join(str(error).split()), file=sys.stderr)
        sys.exit(128 + error.args[0] if isinstance(error, Stopped) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def lacks_preset_data(config: Any) -> bool:
    """Is --data a file that the preset's [prepare] would make, and has not yet?"""
    flags = preset_flags(config.preset, "prepare", seed=config.seed) if config.preset and config.data else []
    folders = [Path(with_home(flag.removeprefix("--out="))) for flag in flags if flag.startswith("--out=")]
    return bool(folders) and Path(config.data).parent in folders and not ranks.once(Path(config.data).exists)


def require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < float("inf"), f"--{name.replace('_', '-')} must be positive, not {value}")
