# Data, hybrid SFT, DPO-tr, the switch and a report. With --full, the paper's other models and figures too.
source "$(dirname "$0")/common.sh"

# All the training comes first, so that a judge that is down keeps no GPU idle.
run prepare.py --out "$data"
if has sft; then run sft.py --data "$data/sft.jsonl" --out "$OUT/sft"; fi
if has sft || has dpo_tr; then
    run dpo_tr.py --model "$HYBRID" --data "$data/prompts.jsonl" --held-out "$data/test.jsonl" --out "$OUT/sgt"
fi
if has switch; then fit_switch "$OUT/switch" --model "$HYBRID"; fi
if [[ $FULL$JUDGED ]]; then run sft.py --data "$data/direct.jsonl" --out "$OUT/direct-sft"; fi
if [[ $FULL ]]; then
    run dpo_tr.py --model "$OUT/direct-sft" --data "$data/prompts.jsonl" --alpha 0 --no-balanced --out "$OUT/direct-dpo"
    for alpha in $ALPHAS; do
        [[ $alpha = "$ALPHA" ]] || run dpo_tr.py --model "$HYBRID" --data "$data/prompts.jsonl" --alpha "$alpha" \
            --held-out "$data/test.jsonl" --out "$OUT/sweep/alpha$alpha"
    done
fi

# evaluate NAME FLAGS...: a row of the table. A judge's win rates are against direct SFT.
rows=() baseline=$report/direct-SFT.jsonl
evaluate() {
    run eval.py "${@:2}" --data "$data/test.jsonl" ${JUDGED:+--baseline "$baseline"} --out "$report/$1"
    rows+=("$report/$1")
}
if [[ $JUDGED ]]; then run sample.py --model "$OUT/direct-sft" --data "$data/test.jsonl" --out "$baseline"; fi
if [[ $FULL && $JUDGED ]]; then evaluate direct-SFT --responses "$baseline"; fi
if [[ $FULL && ! $JUDGED ]]; then evaluate direct-SFT --model "$OUT/direct-sft"; fi
if [[ $FULL ]]; then evaluate direct-DPO --model "$OUT/direct-dpo"; fi
if has sft; then evaluate hybrid-SFT --model "$HYBRID"; fi
evaluate always-thinking --model "$HYBRID" --mode think
evaluate never-thinking --model "$HYBRID" --mode direct
if has sft || has dpo_tr; then evaluate SGT --model "$OUT/sgt"; fi
if has switch && [[ -d $OUT/switch/model ]]; then evaluate switch --model "$OUT/switch"; fi
if [[ $FULL ]]; then source "$root/recipes/figures.sh"; else run plot.py --runs "${rows[@]}" --out "$report"; fi
