"""Imports point down, training loads little, and the README states the true size."""

import ast
import graphlib
import re
import shutil

import pytest

from forking import forked
from helpers import ROOT, copy_of_project, read_rows

LAYERS = [
    "bench study __main__",
    "benchmarks recipes",
    "sft dpo_tr grpo switch eval merge plot",
    "training routing",
    "prepare",
    "data report merging",
    "sample reward",
    "weights graders",
    "model text layouts",
    "ops runtime",
]
PARTS = "eval plot report recipes layouts switch routing merge study merging grpo baselines bench benchmarks".split()  # noqa: SIM905
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
SOURCE = [file for file in (*ROOT.glob("*.py"), *ROOT.glob("[!.]*/*.py")) if file.parent.name not in ("tests", "runs")]
CORE = [file for file in SOURCE if file.relative_to(ROOT).parts[0].removesuffix(".py") not in PARTS]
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
        graph.setdefault(part_of(file), set()).update(set(imports(file)) - {part_of(file), "layouts"})
    assert [(a, b) for a, used in graph.items() for b in used if DEPTH[b] < DEPTH.get(a, 0)] == []
    assert not graph["training"] & {"data", "report"}
    graphlib.TopologicalSorter(graph).prepare()  # which raises on a cycle


@pytest.mark.parametrize("trainer", ["sft", "dpo_tr"])
def test_training_loads_no_data_preparation_report_judge_or_client(trainer, tmp_path):
    script = f"import sys, {trainer}; print(*(getattr(m, '__file__', '') for m in sys.modules.values()), sep='\\n')"
    (tmp_path / "loads.py").write_text(script)
    printed = forked(tmp_path / "loads.py").stdout
    loaded = [file for file in SOURCE if str(file) in printed.splitlines()]
    assert ROOT / "model.py" in loaded
    assert lines(loaded) <= 5800
    assert not [
        file for file in loaded if {part_of(file), file.stem} & {"data", "report", "prepare", "layouts", "client"}
    ]


@pytest.mark.parametrize("script", [file.name for file in ROOT.glob("[a-z]*.py") if file.name != "model.py"])
def test_a_command_has_one_guard_at_its_end(script):
    text = (ROOT / script).read_text()
    assert text.count("__name__ ==") == 1 and text.endswith('if __name__ == "__main__":\n    flags.run(main, Config)\n')


def test_the_core_names_no_part_but_for_one_hand_over_and_no_import_is_hidden():
    assert {(file.name, part) for file in CORE for part in imports(file) if part in PARTS} == {("rows.py", "layouts")}
    assert [file.name for file in CORE if "import_module" in file.read_text()] == ["log.py"]  # for optional packages


def test_the_readme_states_the_size():
    stated = re.search(r"five files come to ([\d,]+) lines\D+([\d,]+)", (ROOT / "README.md").read_text()).groups()
    assert [int(number.replace(",", "")) for number in stated] == pytest.approx([lines(MAIN), lines(CORE)], rel=0.03)
    assert lines(CORE) <= 8800


def test_with_every_part_deleted_the_core_and_a_copy_of_dpo_tr_run(tmp_path):
    core = copy_of_project(tmp_path / "core", *PARTS, *(f"{part}.py" for part in PARTS))
    shutil.copyfile(core / "dpo_tr.py", core / "mine.py")
    (core / "alpaca.jsonl").write_text('{"instruction": "Add.", "input": "1 2"}')
    # The forks see this checkout too, so it is taken off their path.
    (core / "alone.py").write_text(
        "import runpy, sys\n"
        f"sys.path = [p for p in sys.path if not p.startswith({str(ROOT)!r}) or 'site-packages' in p]\n"
        "sys.argv.pop(0)\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    )
    for line in [
        "sft.py --max-steps 60",
        "dpo_tr.py --rounds 1",
        "mine.py --rounds 1",
        "sample.py --model runs/tiny/mine-alpha1.3 --data runs/tiny/data/test.jsonl --max-new-tokens 32 --out a.jsonl",
        "reward.py --reward exact --data a.jsonl --out b.jsonl",
    ]:
        result = forked(core / "alone.py", *line.split(), cwd=core)
        assert result.returncode == 0, result.stderr
    ours, copy = (core / f"runs/tiny/{name}-alpha1.3/model/model.safetensors" for name in ("sgt", "mine"))
    assert ours.read_bytes() == copy.read_bytes() and len(read_rows(core / "b.jsonl")) == 360
    refused = forked(core / "alone.py", "sample.py", "--data=alpaca.jsonl", "--out=c.jsonl", cwd=core).stderr
    assert refused.count("\n") == 1 and "only layouts/ can read this row" in refused
    (core / "open.jsonl").write_text('{"prompt": "1+3", "answer": "4", "response": "<think>4"}')
    refused = forked(core / "alone.py", "reward.py", "--reward=exact", "--data=open.jsonl", "--out=d.jsonl", cwd=core)
    assert "only layouts/ can read a thought inside a reply" in refused.stderr
