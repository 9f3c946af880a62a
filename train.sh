#!/usr/bin/env bash
# ./train.sh [PRESET] [OUT]   data, hybrid SFT, DPO-tr, switch.py, a figure and a table (default: tiny, runs/PRESET)
# ./train.sh ... --full       the paper's four models, its sweep of alpha and all its figures
# ./train.sh ... --compare    DPO-tr beside AdaptThink and switch.py, over three seeds
# ./train.sh ... --plan       print every command, and run none
# ./train.sh test             lint, types and tests
# SEED=1 ./train.sh ...       another seed for every stage
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
preset=tiny
if [[ ${1:--} != -* ]]; then
    preset=$1
    shift
fi

case $preset in
test) extras=dev ;;
tiny | smol | words | mixed) extras=plot ;;
*) extras=plot,math,parquet,server,ifeval ;;
esac
if [[ " $* " = *" --plan "* ]]; then extras=; fi

has_everything() {
    "$1" "$root/runtime/requirements.py" "$extras" 2>/dev/null
}

python=python3
if ! has_everything "$python"; then
    python=$root/.venv/bin/python
    if ! has_everything "$python"; then
        echo "Installing packages into $root/.venv"
        python3 -m venv "$root/.venv"
        "$python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "${root}[$extras]"
    fi
fi

if [ "$preset" = test ]; then
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
    OMP_NUM_THREADS=1 exec "$python" -m pytest -n 2 --dist worksteal "$@"
fi

if [[ ${1:--} != -* ]]; then
    set -- --out "$@"
fi
exec "$python" "$root/__main__.py" experiment --preset "$preset" ${SEED:+--seed "$SEED"} "$@"
