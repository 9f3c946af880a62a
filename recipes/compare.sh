# The ways to teach when to think, side by side: one SFT model, one set of prompts and tests, and several seeds.
source "$(dirname "$0")/common.sh"

run prepare.py --out "$data"
run sft.py --data "$data/sft.jsonl" --out "$OUT/sft"
from=(--model "$OUT/sft" --data "$data/prompts.jsonl")
held_out=$data/validation.jsonl
[[ -f $held_out ]] || held_out=$data/test.jsonl

# evaluate NAME MODEL FLAGS...
evaluate() { run eval.py --model "${@:2}" --data "$data/test.jsonl" --out "$seed/report/$1"; }
rows=() think=() direct=() sweep=()
row() { evaluate "$@"; rows+=("$seed/report/$1"); }

# trained NAME MODEL: a row, and has training damaged either kind of reply?
trained() {
    row "$@"
    evaluate "$1,-always-thinking" "$2" --mode think
    evaluate "$1,-never-thinking" "$2" --mode direct
    think+=("$seed/report/$1,-always-thinking") direct+=("$seed/report/$1,-never-thinking")
}

for SEED in $SEEDS; do
    seed=$OUT/seed$SEED
    for alpha in $ALPHAS; do
        run dpo_tr.py "${from[@]}" --anchor 0 --no-balanced --alpha "$alpha" --held-out "$held_out" --out "$seed/alpha$alpha"
        run eval.py --responses "$seed/alpha$alpha"/held-out/round-*.jsonl --data "$held_out" --out "$seed/rounds/alpha$alpha"
        sweep+=("$seed/rounds/alpha$alpha")
    done
    run dpo_tr.py "${from[@]}" --balanced --out "$seed/sgt-balanced"
    run dpo_tr.py "${from[@]}" --balanced --think-rate 0.5 --out "$seed/sgt-rate"
    run grpo.py "${from[@]}" --balanced --out "$seed/adaptthink"
    fit_switch "$seed/switch" --model "$OUT/sft" --think-rate 0.5

    row always-thinking "$OUT/sft" --mode think
    row never-thinking "$OUT/sft" --mode direct
    think+=("$seed/report/always-thinking") direct+=("$seed/report/never-thinking")
    for budget in $BUDGETS; do row "budget-$budget" "$OUT/sft" --mode think --think-budget "$budget"; done
    trained "DPO-tr,-paper's-loss" "$seed/alpha$ALPHA"
    trained DPO-tr,-anchored-loss "$seed/sgt-balanced"
    trained DPO-tr,-think-rate-0.5 "$seed/sgt-rate"
    row AdaptThink "$seed/adaptthink"
    if [[ -d $seed/switch/model ]]; then row switch "$seed/switch"; fi
done
run plot.py --runs "${think[@]}" --out "$report/think"
run plot.py --runs "${direct[@]}" --out "$report/direct"
run plot.py --runs "${rows[@]}" --rounds "${sweep[@]}" --out "$report"
PYTHONPATH=$root "$PYTHON" -m report.costs "$OUT"/seed*/*
