"""Installing, the docs' examples and the model card."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from helpers import ROOT, copy_of_project, read_rows
from runtime.code import VERSION

SHIPPED = ("*.py", "[a-z]*/*.py", "presets/*.toml", "*/*.jinja", "[a-z]*/*.json")


@pytest.fixture
def checkout(tmp_path):
    return copy_of_project(tmp_path / "checkout", "tests")


def shell(script, folder, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def blocks(path):
    return re.findall(r"```(\w+)\n(.*?)```", path.read_text(), re.DOTALL)


def test_the_wheel_trains_outside_the_checkout_without_triton(checkout, tmp_path):
    shell("python -m pip wheel -q --no-deps --no-build-isolation --wheel-dir ../dist .", checkout)
    shell("python -m pip install -q --no-deps --no-compile --target site dist/*.whl", tmp_path)
    site = tmp_path / "site"
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"sgt", "bin", "self_guided_thinking"}
    for pattern in SHIPPED:
        assert len(list((site / "sgt").glob(pattern))) == len(list(checkout.glob(pattern)))
    (site / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    script = "site/bin/sgt sft --max-steps 60\ntorchrun --standalone -m sgt dpo_tr --alpha 1.3 --rounds 1\n"
    assert str(site) in shell(script + "python -c 'import sgt; print(sgt.__path__)'", tmp_path, PYTHONPATH=site)
    assert read_rows(tmp_path / "runs/tiny/sgt-alpha1.3/metrics.jsonl")[0]["updates"] > 0


def test_the_model_card_has_the_settings_and_its_example_runs(trained, capsys):
    (_, settings), (_, example), (_, serving) = blocks(trained / "sft/model/README.md")
    assert '"lr": 0.002' in settings
    assert all(engine in serving for engine in ("vllm serve", "sglang", "llama-server"))
    exec(example.replace("=256", "=256, do_sample=False"), {"FOLDER": trained / "sft/model"})
    assert re.search(r"31%7.*assistant\n<think>\n\d*\n</think>\n\n\d<\|im_end\|>", capsys.readouterr().out, re.DOTALL)


def test_a_plain_install_resolves_to_versions_that_work(checkout, tmp_path):
    """pip takes the newest of everything that the bounds allow. Only torch and what it brings come from here."""
    needs = [
        Requirement(line)
        for line in tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["dependencies"]
    ]
    wanted = shlex.join(str(need) for need in needs if need.name not in ("torch", "triton"))
    shell(f"python -m pip install -q --no-compile --target ../site {wanted}", checkout)
    script = "python sft.py --max-steps 2\npython sample.py --model runs/tiny/sft --prompt 31%7 --max-new-tokens 2\n"
    where = shell(
        script + "python -c 'import tokenizers; print(tokenizers.__file__)'", checkout, PYTHONPATH=tmp_path / "site"
    )
    assert str(tmp_path / "site") in where


def test_every_dependency_has_two_bounds_and_train_sh_judges_by_them(checkout, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == VERSION
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    for line in project["dependencies"] + extras:
        assert {bound.operator for bound in Requirement(line).specifier} == {">=", "<"}, line
    check = "python runtime/requirements.py dev && echo fits || echo differs"
    assert shell(check, checkout) == "fits\n"
    (tmp_path / "tokenizers-1.0.1.dist-info").mkdir()
    (tmp_path / "tokenizers-1.0.1.dist-info/METADATA").write_text("Name: tokenizers\nVersion: 1.0.1\n")
    assert shell(check, checkout, PYTHONPATH=tmp_path) == "differs\n"
