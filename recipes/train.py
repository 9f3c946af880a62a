"""Data, hybrid SFT, DPO-tr, the switch and a report. With --full, the paper's other models and figures too."""

from pathlib import Path

from graders import ATHENE
from recipes.setup import Setup


def train(setup: Setup, hybrid: Path | str) -> dict[str, Path]:
    """Each model that decides for itself, by its row's name. All training comes first, so no GPU waits for a judge."""
    run, data, out, full = setup.pipeline.run, setup.data, setup.out, setup.config.full
    models, prompts = {}, {"model": hybrid, "data": data / "prompts.jsonl"}
    run("prepare", data)
    if setup.has("sft"):
        run("sft", out / "sft", data=data / "sft.jsonl")
    if setup.has("sft") or setup.has("dpo_tr"):
        models["SGT"] = run("dpo_tr", out / "sgt", **prompts, held_out=data / "test.jsonl")
    if setup.has("switch") and setup.pipeline.fit_switch(out / "switch", **prompts):
        alone = {"samples": out / "switch/samples.jsonl", "early_exit": False}
        if setup.settings("switch").early_exit and setup.pipeline.fit_switch(out / "router", model=hybrid, **alone):
            models["router-alone"] = out / "router"
        models["switch"] = out / "switch"
    if full or setup.judge_of():
        run("sft", out / "direct-sft", data=data / "direct.jsonl")
    if full:
        run("dpo_tr", out / "direct-dpo", **prompts | {"model": out / "direct-sft"}, alpha=0, balanced=False)
    for alpha, folder in sweep(setup).items():
        if folder != out / "sgt":
            run("dpo_tr", folder, **prompts, alpha=alpha, held_out=data / "test.jsonl")
    return models


def sweep(setup: Setup) -> dict[float, Path]:
    """With --full, the run at each alpha."""
    folders = {alpha: setup.out / f"sweep/alpha{alpha:g}" for alpha in setup.alphas}
    return folders | {setup.dpo.alpha: setup.out / "sgt"} if setup.config.full else {}


def table(setup: Setup, hybrid: Path | str, models: dict[str, Path]) -> list[Path]:
    """An evaluation for each row. A judge's win rates are against direct SFT."""
    run, out, test, baseline = setup.pipeline.run, setup.out, setup.data / "test.jsonl", None
    if judge := setup.judge_of():
        baseline = run("sample", setup.report / "direct-SFT.jsonl", model=out / "direct-sft", data=test)
    rows: dict[str, dict[str, object]] = {}
    if setup.config.full:
        rows["direct-SFT"] = {"responses": baseline} if baseline else {"model": out / "direct-sft"}
        rows["direct-DPO"] = {"model": out / "direct-dpo"}
    if setup.has("sft"):
        rows["hybrid-SFT"] = {"model": hybrid}
    rows |= {
        "always-thinking": {"model": hybrid, "mode": "think"},
        "never-thinking": {"model": hybrid, "mode": "direct"},
    }
    for budget in setup.config.budgets:
        rows[f"budget-{budget}"] = {"model": hybrid, "mode": "think", "think_budget": budget}
    rows |= {name: {"model": model} for name, model in models.items()}
    return [run("eval", setup.report / name, **rows[name], data=test, baseline=baseline, **judge) for name in rows]


def figures(setup: Setup, rows: list[Path]) -> None:
    """The paper's figures, whose win rates are against direct DPO, and its table of benchmarks."""
    run, out, report, test = setup.pipeline.run, setup.out, setup.report, setup.data / "test.jsonl"
    modes, reward = (report / "always-thinking", report / "never-thinking"), setup.dpo.reward or ATHENE
    gap = [run("reward", mode / "scored.jsonl", reward=reward, data=mode / "rows.jsonl") for mode in modes]

    def against_direct_dpo(folder: Path, responses: list[Path]) -> Path:
        baseline = report / "direct-DPO/rows.jsonl"
        return run("eval", folder, responses=responses, task="judge", data=test, baseline=baseline, **setup.judge)

    versus = report / "against-direct-DPO"
    run(
        "plot",
        versus,
        runs=[against_direct_dpo(versus / n, [report / n / "rows.jsonl"]) for n in ("hybrid-SFT", "SGT")],
    )
    rounds = [
        against_direct_dpo(report / f"rounds/alpha{alpha:g}", setup.held_out_replies(folder))
        for alpha, folder in sweep(setup).items()
    ]

    models = {
        "direct-SFT": out / "direct-sft",
        "hybrid-SFT": out / "sft",
        "direct-DPO": out / "direct-dpo",
        "SGT": out / "sgt",
    }
    others = {f"SGT-alpha{alpha:g}": folder for alpha, folder in sweep(setup).items() if folder != out / "sgt"}
    scores, judge = [report / name for name in models], setup.judge_of()
    for name, model in others.items():
        baseline = report / "direct-SFT.jsonl" if judge else None
        scores.append(run("eval", report / name, model=model, data=test, baseline=baseline, **judge))
    for benchmark in filter(None, setup.evaluations):
        given = {"data": setup.data / f"benchmarks/{benchmark}.jsonl"} | setup.judge_of(benchmark)
        scores += [
            run("eval", report / benchmark / name, model=model, **given) for name, model in (models | others).items()
        ]
    run("plot", report, runs=rows, gap=gap, rounds=rounds, benchmarks=scores)


def recipe(setup: Setup) -> None:
    own = setup.tables.get("dpo_tr", setup.tables.get("switch", {})).get("model", "")
    hybrid = setup.out / "sft" if setup.has("sft") else own
    rows = table(setup, hybrid, train(setup, hybrid))
    if setup.config.full:
        figures(setup, rows)
    else:
        setup.pipeline.run("plot", setup.report, runs=rows)
