"""Imports point down, training loads little, and the README states the true size."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from helpers import ROOT

LAYERS = [
    "bench study __main__",
    "benchmarks recipes",
    "sft dpo_tr grpo switch prepare eval merge plot",
    "training routing",
    "data report",
    "sample reward",
    "weights graders",
    "model text",
    "ops runtime",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
SOURCE = [file for file in (*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")) if file.parent.name != "tests"]
MAIN = ["model.py", "sft.py", "sample.py", "reward.py", "dpo_tr.py"]


def part_of(file):
    return file.relative_to(ROOT).parts[0].removesuffix(".py")


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        names = [node.module] if isinstance(node, ast.ImportFrom) else []
        names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from {name.split(".")[0] for name in names} & DEPTH.keys()


def lines(files):
    return sum(len((ROOT / file).read_text().splitlines()) for file in files)


def test_imports_point_down_or_along_a_layer_with_no_cycle():
    graph = {}
    for file in SOURCE:
        graph.setdefault(part_of(file), set()).update(set(imports(file)) - {part_of(file)})
    assert [(a, b) for a, used in graph.items() for b in used if DEPTH[b] < DEPTH[a]] == []
    assert not graph["training"] & {"data", "report"}
    graphlib.TopologicalSorter(graph).prepare()  # which raises on a cycle


@pytest.mark.parametrize("trainer", ["sft", "dpo_tr"])
def test_training_loads_no_data_preparation_report_judge_or_client(trainer):
    script = f"import sys, {trainer}; print(*(getattr(m, '__file__', '') for m in sys.modules.values()), sep='\\n')"
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    loaded = [file for file in SOURCE if str(file) in printed.splitlines()]
    assert ROOT / "model.py" in loaded
    print(lines(loaded))
    assert not [
        file for file in loaded if {part_of(file), file.stem} & {"data", "report", "prepare", "judge", "client"}
    ]


@pytest.mark.parametrize("script", [file.name for file in ROOT.glob("[a-z]*.py") if file.name != "model.py"])
def test_a_command_has_one_guard_at_its_end(script):
    text = (ROOT / script).read_text()
    assert text.count("__name__ ==") == 1 and text.endswith('if __name__ == "__main__":\n    flags.run(main, Config)\n')


def test_the_readme_states_the_size():
    five, everything = re.search(r"([\d,]+) lines\D+([\d,]+) lines", (ROOT / "README.md").read_text()).groups()
    stated = [int(number.replace(",", "")) for number in (five, everything)]
    assert stated == pytest.approx([lines(MAIN), lines([*SOURCE, "train.sh", *ROOT.glob("recipes/*.sh")])], rel=0.05)
