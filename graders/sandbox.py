"""Run a model's program under bubblewrap: no network, no /proc, no writable folder, only the system's libraries.

The harness sends READY down a pipe before the program starts. A program cannot take that back, so without it the
sandbox is at fault, and after it the program is.
"""

import os
import select
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from runtime.log import require

SECONDS = 6.0
START_SECONDS = 60.0  # for the sandbox itself, so that a slow start does not count against the program
PROCESSES = 4  # threads count, and so does the program itself
MEMORY_BYTES = 2 << 30  # address space of each process
STACK_BYTES = 256 << 20
OUTPUT_BYTES = 64 << 20

PYTHON = "/usr/bin/python3"
HARNESS = Path(__file__).with_name("harness.py").read_text()
READY = "<sandbox ready>"
BROKEN = "grading code needs a sandbox, but {}: install bubblewrap, util-linux and python3, and allow user namespaces"
COUNT_PROCESSES = """
import os, signal
for count in range(1, {} + 2):
    try:
        if os.fork() == 0:
            signal.pause()
    except BlockingIOError:
        print(count)
        break
"""


def find(tool: str) -> str:
    path = shutil.which(tool)
    require(path, BROKEN.format(f"{tool} is missing"))
    return str(path)


def command(program_fd: int, stdin_fd: int, function: str) -> list[str]:
    words = [find("bwrap"), "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
    for path in (find(PYTHON), "/usr/lib", "/usr/lib64", "/lib", "/lib64"):
        words += ["--ro-bind-try", path, path]
    words += ["--ro-bind", find("prlimit"), "/prlimit", "--dev-bind", os.devnull, os.devnull]
    words += ["--file", str(program_fd), "/program.py", "--file", str(stdin_fd), "/dev/stdin", "--remount-ro", "/"]
    # Set inside the user namespace, the process limit counts this sandbox alone. One more is for bubblewrap's init.
    words += ["/prlimit", f"--nproc={PROCESSES + 1}", f"--as={MEMORY_BYTES}", f"--stack={STACK_BYTES}:"]
    words += ["--fsize=0", "--core=0", "--nofile=64"]  # in-memory files and pipes take no address space
    words += [PYTHON, "-S", "-X", "utf8", "-X", "int_max_str_digits=50000", "-c", HARNESS, READY, function]
    if os.getuid() == 0:  # root is exempt from the process limit
        words = [find("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups", *words]
    return [find("choom"), "-n", "1000", "--", *words]  # out of memory, the kernel kills this before the trainer


def read_pipe(pipe: int, seconds: float, until: bytes | None = None) -> tuple[bytes, bool]:
    """What arrives before the pipe closes or `until` appears, and whether that was within the limits."""
    poller, output, deadline = select.poll(), bytearray(), time.monotonic() + seconds
    poller.register(pipe, select.POLLIN)
    while len(output) <= OUTPUT_BYTES and (left := deadline - time.monotonic()) > 0 and poller.poll(1000 * left):
        output += (chunk := os.read(pipe, 1 if until else 1 << 16))  # byte by byte, so as not to read past `until`
        if not chunk or (until and output.endswith(until)):
            return bytes(output), True
    return bytes(output), False


def run(program: str, stdin: str, function: str = "") -> str | None:
    """What the program prints, or what `function` returns as JSON. None if it fails or exceeds a limit."""
    with ExitStack() as stack:
        fds = []
        for text in (program, stdin):
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(text.encode(errors="replace"))
            file.seek(0)
            fds.append(file.fileno())
        process = subprocess.Popen(
            command(fds[0], fds[1], function),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=fds,
            cwd="/",
            env={"PYTHONHASHSEED": "0"},  # the order of a set must not change a grade between runs
        )
        stack.enter_context(process)
        stack.callback(process.kill)  # the whole process namespace dies with it
        assert process.stdout
        log = read_pipe(process.stdout.fileno(), START_SECONDS, until=READY.encode())[0].decode(errors="replace")
        require(log.endswith(READY), BROKEN.format(f"it did not start ({' '.join(log.split()) or 'no message'})"))
        output, finished = read_pipe(process.stdout.fileno(), SECONDS)  # bubblewrap holds the pipe open until it ends
        return output.decode(errors="replace") if finished and process.wait() == 0 else None


@cache
def probe() -> None:
    counted = run(COUNT_PROCESSES.format(PROCESSES), "")
    require(counted == f"{PROCESSES}\n", BROKEN.format("its process limit does not hold (that takes Linux 5.14)"))
