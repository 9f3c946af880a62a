"""`sgt COMMAND` and `torchrun -m sgt COMMAND`: run that script as it runs in a checkout."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("prepare", "sft", "dpo_tr", "grpo", "switch", "sample", "reward", "eval", "merge", "plot", "study", "bench")
COMMANDS = {name: name for name in SCRIPTS} | {"experiment": "recipes.experiment"}


def main() -> None:
    command, *flags = sys.argv[1:] or ["--help"]
    usage = f"usage: sgt {{{','.join(COMMANDS)}}} [--help]"
    if command in ("-h", "--help"):
        return print(usage)
    if command not in COMMANDS:
        sys.exit(f"error: no command {command}; {usage}")
    sys.path[0], sys.argv[1:] = str(Path(__file__).parent), flags  # the scripts import one another by bare name
    runpy.run_module(COMMANDS[command], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
