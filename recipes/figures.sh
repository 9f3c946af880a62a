# The end of train.sh --full: the paper's figures, whose win rates are against direct DPO, and its benchmarks.
for mode in always-thinking never-thinking; do
    run reward.py --reward "$REWARD" --data "$report/$mode/rows.jsonl" --out "$report/$mode/scored.jsonl"
done

versus=(--task judge --data "$data/test.jsonl" --baseline "$report/direct-DPO/rows.jsonl")
for name in hybrid-SFT SGT; do
    run eval.py --responses "$report/$name/rows.jsonl" "${versus[@]}" --out "$report/against-direct-DPO/$name"
done
run plot.py --runs "$report"/against-direct-DPO/{hybrid-SFT,SGT} --out "$report/against-direct-DPO"

sweep=()
for alpha in $ALPHAS; do
    if [[ $alpha = "$ALPHA" ]]; then trained=$OUT/sgt; else trained=$OUT/sweep/alpha$alpha; fi
    run eval.py --responses "$trained"/held-out/round-*.jsonl "${versus[@]}" --out "$report/rounds/alpha$alpha"
    sweep+=("$report/rounds/alpha$alpha")
done

scores=("$report"/{direct-SFT,hybrid-SFT,direct-DPO,SGT})
for benchmark in $BENCHMARKS; do
    for model in direct-SFT:direct-sft hybrid-SFT:sft direct-DPO:direct-dpo SGT:sgt; do  # a row's name, and its run
        scores+=("$report/$benchmark/${model%:*}")
        run eval.py --model "$OUT/${model#*:}" --data "$data/benchmarks/$benchmark.jsonl" --out "${scores[@]: -1}"
    done
done
run plot.py --runs "${rows[@]}" --gap "$report"/{always,never}-thinking/scored.jsonl --rounds "${sweep[@]}" \
    --benchmarks "${scores[@]}" --out "$report"
