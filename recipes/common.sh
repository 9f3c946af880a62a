# What every recipe starts with. experiment.py sets the capitalised variables, from its flags and the preset.
set -euo pipefail
root=$(dirname "${BASH_SOURCE[0]}")/..
data=$OUT/data report=$OUT/report

# run SCRIPT FLAGS...: print a command and run it, with the preset and the seed, on every GPU there is.
run() {
    local script=$1 launcher=()
    shift
    [[ $script = plot.py || $script = reward.py || -z $SEED ]] || set -- --seed "$SEED" "$@"
    [[ $script = plot.py ]] || set -- --preset "$PRESET" "$@"
    [[ $script = plot.py || $GPUS -le 1 ]] || launcher=(-m torch.distributed.run --standalone --nproc-per-node "$GPUS")
    echo "== $script$(printf ' %q' "$@")"
    "$PYTHON" ${launcher[@]+"${launcher[@]}"} "$root/$script" "$@" --refresh &
    trap "kill $!; wait $!; exit 143" INT TERM  # a trainer saves its state first
    wait $!
}

# has TABLE: does the preset have it?
has() { [[ " $TABLES " = *" $1 "* ]]; }

# fit_switch FOLDER FLAGS...: if switch.py reports and writes no model, the recipe goes on without it.
fit_switch() { run switch.py --data "$data/prompts.jsonl" --out "$@" || [[ -f $1/summary.json && ! -d $1/model ]]; }
