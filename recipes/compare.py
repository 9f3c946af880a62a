"""The ways to teach when to think, side by side: one SFT model, one set of prompts and tests, and several seeds."""

from dataclasses import replace
from pathlib import Path

from recipes.setup import Setup
from report import costs
from runtime.log import say
from text.rows import Row

PAPERS: Row = {"anchor": 0, "balanced": False}
VARIANTS: dict[str, tuple[str, Row]] = {  # by folder: the row's name, and dpo_tr.py's flags
    "sgt-balanced": ("DPO-tr,-anchored-loss", {"balanced": True}),
    "sgt-balanced-unanchored": ("DPO-tr,-paper's-loss,-balanced", {"balanced": True, "anchor": 0}),
    "sgt-anchored-free": ("DPO-tr,-anchored-loss,-free", {"balanced": False, "anchor": 0.03}),
    "sgt-rate": ("DPO-tr,-think-rate-0.5", {"balanced": True, "think_rate": 0.5}),
}


def one_seed(setup: Setup, seed: int) -> dict[str, list[Path]]:
    """Train and test each method. Gives the evaluations: the table's rows, each forced mode's, and those by round."""
    pipeline, sft, home = replace(setup.pipeline, seed=seed), setup.out / "sft", setup.out / f"seed{seed}"
    run, start = pipeline.run, {"model": sft, "data": setup.data / "prompts.jsonl"}
    has_validation = setup.settings("prepare").source[0] in ("words", "mixed")
    held_out, rounds = setup.data / ("validation.jsonl" if has_validation else "test.jsonl"), []

    for alpha in setup.alphas:
        folder = run("dpo_tr", home / f"alpha{alpha:g}", **start, **PAPERS, alpha=alpha, held_out=held_out)
        rounds.append(
            run("eval", home / "rounds" / folder.name, responses=setup.held_out_replies(folder), data=held_out)
        )
    trained = {"DPO-tr,-paper's-loss": home / f"alpha{setup.dpo.alpha:g}"}
    trained |= {name: run("dpo_tr", home / folder, **start, **given) for folder, (name, given) in VARIANTS.items()}
    models = trained | {"AdaptThink": run("grpo", home / "adaptthink", **start, balanced=True)}
    if pipeline.fit_switch(home / "switch", **start, think_rate=0.5):
        models["switch"] = home / "switch"

    def test(name: str, model: Path, **given: object) -> Path:
        return run("eval", home / "report" / name, model=model, **given, data=setup.data / "test.jsonl")

    found = {
        "think": [test("always-thinking", sft, mode="think")],
        "direct": [test("never-thinking", sft, mode="direct")],
    }
    budgets = [test(f"budget-{budget}", sft, mode="think", think_budget=budget) for budget in setup.config.budgets]
    rows = [*found["think"], *found["direct"], *budgets, *(test(name, model) for name, model in models.items())]
    for name, model in trained.items():  # has training damaged either kind of reply?
        found["think"].append(test(f"{name},-always-thinking", model, mode="think"))
        found["direct"].append(test(f"{name},-never-thinking", model, mode="direct"))
    return found | {"rows": rows, "rounds": rounds}


def recipe(setup: Setup) -> None:
    run = setup.pipeline.run
    run("prepare", setup.data)
    run("sft", setup.out / "sft", data=setup.data / "sft.jsonl")
    seeds = [one_seed(setup, seed) for seed in setup.config.seeds]
    found = {kind: [folder for seed in seeds for folder in seed[kind]] for kind in seeds[0]}
    for mode in ("think", "direct"):
        run("plot", setup.report / mode, runs=found[mode])
    run("plot", setup.report, runs=found["rows"], rounds=found["rounds"])
    if not setup.config.plan:
        say("\n" + costs.table_of(sorted(setup.out.glob("seed*/*"))))
