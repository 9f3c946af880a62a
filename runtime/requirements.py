"""For train.sh: `python requirements.py EXTRA,...` succeeds if this environment is within pyproject.toml's bounds."""

import sys
import tomllib
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement  # huggingface-hub brings it
from packaging.specifiers import SpecifierSet

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


def requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            for extra in requirement.extras:
                yield from requirements(PROJECT["optional-dependencies"][extra])
        elif not requirement.marker or requirement.marker.evaluate():
            yield requirement


if __name__ == "__main__":
    wanted = requirements([*PROJECT["dependencies"], f"{PROJECT['name']}[{sys.argv[1]}]"])
    within = all(need.specifier.contains(version(need.name), prereleases=True) for need in wanted)
    sys.exit(0 if within and sys.version.split()[0] in SpecifierSet(PROJECT["requires-python"]) else 1)
