"""`sgt COMMAND` and `torchrun -m sgt COMMAND`: run that script as it runs in a checkout."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parent
# A command is a script that ends by running its Config, here or one folder down. So a fork's own is one too.
SCRIPTS = (file for pattern in ("[a-z]*.py", "[a-z]*/*.py") for file in sorted(ROOT.glob(pattern)))
RUNNABLE = [file for file in SCRIPTS if file.read_bytes().rstrip().endswith(b"flags.run(main, Config)")]
COMMANDS = {file.stem: ".".join(file.relative_to(ROOT).with_suffix("").parts) for file in RUNNABLE}


def main() -> None:
    command, *flags = sys.argv[1:] or ["--help"]
    usage = f"usage: sgt {{{','.join(COMMANDS)}}} [--help]"
    if command in ("-h", "--help"):
        return print(usage)
    if command not in COMMANDS:
        sys.exit(f"error: no command {command}; {usage}")
    sys.path[0], sys.argv[1:] = str(ROOT), flags  # the scripts import one another by bare name
    runpy.run_module(COMMANDS[command], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
