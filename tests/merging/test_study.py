"""The mode study from end to end, on the toy."""

import json
from collections import Counter

import study
from helpers import ROOT, command, in_process, read_rows


def test_the_study_picks_its_ratio_on_validation_prompts_and_tests_on_others(tmp_path, monkeypatch):
    preset = (ROOT / "presets/tiny.toml").read_text().replace("[sft]", "[sft]\nmax_steps = 30")
    (tmp_path / "short.toml").write_text(preset.replace("27000", "900").replace("k = 4", "k = 1"))

    monkeypatch.setattr("recipes.pipeline.launch", in_process)
    command(study, preset=tmp_path / "short.toml", out=tmp_path, shares=[0, 0.5, 1], outside=["worded"], size=30)

    validation, test = (read_rows(tmp_path / f"data/{name}.jsonl") for name in ("validation", "test"))
    assert len(validation) == len(test) == 30 and not {row["id"] for row in validation} & {row["id"] for row in test}
    merits = Counter()
    for file in (tmp_path / "report/validation").glob("*/*/rows.jsonl"):
        merits[file.parent.parent.name] += sum(row["reward"] - bool(row["format_error"]) for row in read_rows(file))
    trained = {row["messages"][0]["content"] for row in read_rows(tmp_path / "data/paired/sft.jsonl")}
    assert not trained & {row["prompt"] for row in validation + test}
    for name, count in {"test": 7, "worded": 4}.items():
        models = {folder.parent.name for folder in (tmp_path / "report" / name).glob("*/think")}
        [best] = models - {"paired", "combined", "ratio", "sequential", "think", "direct"}
        assert len(models) == count and merits[best] == max(merits.values())
    assert json.loads((tmp_path / "sequential/config.json").read_text())["model"].endswith("sequential-1")
    assert (tmp_path / "report/validation/merges.png").exists()
    assert "mode: think" in (tmp_path / "report/test/modes.md").read_text()
