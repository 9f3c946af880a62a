"""The manual's commands and links."""

import os
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from helpers import ROOT, copy_of_project
from runtime.flags import parse

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def scripts(page):
    return re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)


def commands(script):
    """The module and the arguments of each line that runs one of our commands."""
    for line in script.replace("\\\n", " ").splitlines():
        words = [word for word in shlex.split(line, comments=True) if word != "&"]
        for place, word in enumerate(words):
            argv = words[place + 1 :]
            if word == "./train.sh" and argv[:1] != ["test"]:
                yield "recipes.experiment", ["--preset", *argv] if argv and argv[0][0] != "-" else argv
            elif word.endswith(".py") and (ROOT / word).exists():
                yield word.removesuffix(".py"), argv


@pytest.mark.parametrize("page", [page for page in PAGES if scripts(page)], ids=lambda page: page.name)
def test_every_command_parses(page):
    found = [command for script in scripts(page) for command in commands(script)]
    configs = [parse(import_module(name).Config, name, argv) for name, argv in found]
    assert configs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_readmes_toy_runs_as_written(tmp_path):
    checkout = copy_of_project(tmp_path / "checkout", "tests")
    [toy] = [script for script in scripts(PAGES[0]) if "31%7" in script]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-ec", toy], cwd=checkout, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    replies = result.stdout.splitlines()[-4::2]  # a line of figures follows each
    assert replies == re.findall(r"--prompt \S+ +# (.*)", toy)
