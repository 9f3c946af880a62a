# The ways to teach when to think, side by side: one SFT model, one set of prompts and tests, and several seeds.
source "$(dirname "$0")/common.sh"

run prepare.py --out "$data"
run sft.py --data "$data/sft.jsonl" --out "$OUT/sft"

# evaluate NAME MODEL FLAGS...
evaluate() { run eval.py --model "${@:2}" --data "$data/test.jsonl" --out "$seed/report/$1"; }
rows=() think=() direct=()
row() { evaluate "$@"; rows+=("$seed/report/$1"); }

for SEED in $SEEDS; do
    seed=$OUT/seed$SEED
    run dpo_tr.py --model "$OUT/sft" --data "$data/prompts.jsonl" --out "$seed/sgt"
    run dpo_tr.py --model "$OUT/sft" --data "$data/prompts.jsonl" --balanced --out "$seed/sgt-balanced"
    run grpo.py --model "$OUT/sft" --data "$data/prompts.jsonl" --balanced --out "$seed/adaptthink"
    fit_switch "$seed/switch" --model "$OUT/sft" --think-rate 0.5
    fit_switch "$seed/sgt-switch" --model "$seed/sgt" --think-rate 0.5

    row always-thinking "$OUT/sft" --mode think
    row never-thinking "$OUT/sft" --mode direct
    row DPO-tr "$seed/sgt"
    row DPO-tr-balanced,-dialled "$seed/sgt-balanced" --think-rate 0.5
    row AdaptThink "$seed/adaptthink"
    if [[ -d $seed/switch/model ]]; then row switch "$seed/switch"; fi
    if [[ -d $seed/sgt-switch/model ]]; then row DPO-tr,-then-switch "$seed/sgt-switch"; fi

    # Has DPO-tr damaged either kind of reply?
    evaluate DPO-tr,-always-thinking "$seed/sgt" --mode think
    evaluate DPO-tr,-never-thinking "$seed/sgt" --mode direct
    think+=("$seed/report/always-thinking" "$seed/report/DPO-tr,-always-thinking")
    direct+=("$seed/report/never-thinking" "$seed/report/DPO-tr,-never-thinking")
done
run plot.py --runs "${think[@]}" --out "$report/think"
run plot.py --runs "${direct[@]}" --out "$report/direct"
run plot.py --runs "${rows[@]}" --out "$report"
PYTHONPATH=$root "$PYTHON" -m report.costs "$OUT"/seed*/*
