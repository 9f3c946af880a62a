import base64
import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from graders import code, sandbox
from helpers import can_sandbox
from runtime.log import UserError

pytestmark = pytest.mark.skipif(not can_sandbox(), reason="needs bubblewrap")

ADD = "print(sum(map(int, input().split())))"
SUM = {"input": "1 2\n", "output": "3\n"}


def fenced(program):
    return f"Here it is:\n```python\n{program}\n```\nDone."


def prints(program, output, stdin=""):
    return code.grade({"tests": [{"input": stdin, "output": output}]}, fenced(program))


def returns(body, output, after=""):
    program = f"class Solution:\n    def solve(self, a: List[int], b: str):\n        {body}\n{after}"
    return code.grade({"tests": [{"input": '[1, 2]\n"x"', "output": output}], "function": "solve"}, fenced(program))


def pack(value, protocol=4):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def attempt(statement):
    """A program that says whether the statement worked, so that a crash is not mistaken for a refusal."""
    return f"import os, socket\ntry:\n    {statement}\n    print('done')\nexcept OSError:\n    print('refused')"


def unconfined(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def children(count, seconds=0):
    return f"""import os, time
for _ in range({count}):
    if os.fork() == 0:
        os.setsid()
        time.sleep(20)
        os._exit(0)
time.sleep({seconds})
print("ok")"""


def processes_named(name):
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            count += name.encode() in path.read_bytes()
    return count


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize(
    "program",
    [
        ADD,
        f"def main():\n    {ADD}\nif __name__ == '__main__':\n    main()",
        "print(sum(map(int, sys.stdin.buffer.read().split())))",
        "print(sum(map(int, stdin.readline().split())))",
        "print(sum(map(int, open(0).read().split())))",
        "print(sum(map(int, open('/dev/stdin').read().split())))",
        f"{ADD}\nexit()\nprint(4)",
        f"{ADD}\nquit(1)",
        f"{ADD}\nsys.stdout.close()",
        f"print('debug', file=sys.stderr)\n{ADD}",
        f"from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass A:\n    a: B\n{ADD}",
        f"import threading\nthreading.stack_size(1 << 29)\nthreading.Thread(target=lambda: {ADD}).start()",
        "def depth(n):\n    return n and 1 + depth(n - 1)\nprint(depth(45_000) // 15_000)",
        "print(pow(2, 3, 5) * gcd(2, 3) * Counter('a')['a'] * random.randint(1, 1) * bisect.bisect([0], 1))",
        "print(len(str(10**5999)) // 2000)",
    ],
)
def test_usual_ways_to_write_a_program_pass(program):
    assert prints(program, "3", "1 2\n")


def test_deep_memoised_recursion_has_enough_stack():
    if sandbox.run("print(sys.version_info[1])", "") in ("12\n", "13\n"):
        pytest.skip("Python 3.12 and 3.13 cap recursion through C")
    assert prints("@lru_cache(None)\ndef f(n):\n    return n and 1 + f(n - 1)\nprint(f(24_000))", "24000")


@pytest.mark.parametrize(
    "program",
    [
        "",
        "print(4)",
        "print(3",
        "print(3)\n1 / 0",
        "print(3)\0\ud800",
        "sys.stdout.buffer.write(b'3\\xff')",
        "import os\nos.kill(os.getpid(), 9)",
        "sys.stderr.write('bwrap: setting up uid map: Permission denied')\nimport os\nos._exit(1)",
    ],
)
def test_wrong_or_crashing_programs_fail_without_an_error(program):
    assert not prints(program, "3")


def test_the_last_program_in_a_closed_block_is_graded():
    row = {"tests": [SUM]}
    assert code.grade(row, fenced("print(4)") + "\n" + fenced(ADD))
    assert not code.grade(row, fenced(ADD) + "\n" + fenced("print(4)"))
    assert not code.grade(row, ADD)
    assert not code.grade(row, f"```python\n{ADD}")


@pytest.mark.parametrize("label", ["python", ""])
@pytest.mark.parametrize(
    "after",
    [
        "```text\n3\n```",
        "For 1 2, `print(total)` shows:\n```\n3\n```",
        "```python\n# 1 2\n3\n```",
        "```bash\npython -c 'print(1, 2)' | python add.py\n```",
        "```\n$ python -c 'print(1, 2)' | python add.py\n```",
        "```python\n>>> print(1 + 2)\n3\n```",
    ],
)
def test_sample_output_and_commands_are_not_the_program(label, after):
    assert code.grade({"tests": [SUM]}, f"```{label}\n{ADD}\n```\n{after}")


def test_an_example_call_is_not_the_function():
    row = {"tests": [{"input": "4", "output": "5"}], "function": "step"}
    assert code.grade(row, fenced("def step(n):\n    return n + 1") + fenced("print(step(1))"))


@pytest.mark.parametrize(
    "answer",
    [
        f"1. Run this:\n   ```python\n   if True:\n\n       {ADD}\n   ```\n2. Done.",
        f"  ```py\r\n  if True:\r\n\r\n    {ADD}\r\n  ```",
        f"Inside ``` marks:\n````Python title=add.py\n{ADD}\n````",
        f"```python\nprint(4)\nAgain: ```python\n{ADD}\n```",
        f"```code\n{ADD}```",
    ],
)
def test_a_fence_may_be_indented_or_untidy(answer):
    assert code.grade({"tests": [SUM]}, answer)


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("\n é b \r\nc\n\n", "é b\nc", True),
        ("1.50   2e1", "1.5 20", True),
        ("a  b", "a b", False),
        ("yes", "YES", False),
        ("1\n\n2", "1\n2", False),
        ("1\n2", "1", False),
        ("0.30000000000000004", "0.3", False),
        ("50000000000000001", "50000000000000000", False),
        ("sNaN", "1", False),
    ],
)
def test_printed_lines_match_as_text_or_as_exact_decimals(printed, expected, same):
    assert prints(f"print({printed!r})", expected) == same


@pytest.mark.parametrize(
    ("body", "expected", "same"),
    [
        ("return [a, b]", '[[1, 2], "x"]', True),
        ("return tuple(a)", "[1, 2]", True),
        ("return 2.0", "2", True),
        ("print('debug', flush=True); return True", "true", True),
        ("return a[::-1]", "[1, 2]", False),
        ("return [tuple(a)]", "[[1, 2]]", False),
        ("return set(a)", "[1, 2]", False),
        ("return '2'", "2", False),
        ("print(2); exit()", "2", False),
    ],
)
def test_a_function_is_judged_by_the_value_it_returns(body, expected, same):
    assert returns(body, expected) == same


def test_a_function_runs_without_its_main_block():
    assert returns("return 1", "1", after="if __name__ == '__main__':\n    input()")


def test_grading_stops_at_the_first_failure(monkeypatch):
    calls = []
    monkeypatch.setattr(sandbox, "run", lambda *arguments: calls.append(arguments))
    assert not code.grade({"tests": [SUM, SUM], "hidden_tests": "never unpacked"}, fenced(ADD))
    assert calls == [(ADD, SUM["input"], "")]  # and the expected output stays outside


@pytest.mark.parametrize(
    "program", ["while True: pass", "import time\ntime.sleep(20)", "import os, time\nos.close(1)\ntime.sleep(20)"]
)
def test_a_slow_program_is_stopped(monkeypatch, program):
    monkeypatch.setattr(sandbox, "SECONDS", 0.3)
    start = time.monotonic()
    assert not prints(f"print('ok', flush=True)\n{program}", "ok")
    assert time.monotonic() - start < 5


def test_a_program_within_the_time_limit_passes(monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 1.0)
    assert prints("import time\ntime.sleep(0.5)\nprint('ok')", "ok")


def test_memory_is_limited(monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 128 << 20)
    assert prints("bytes(90 << 20)\nprint('ok')", "ok")
    assert not prints("bytes(130 << 20)\nprint('ok')", "ok")


def test_output_is_limited(monkeypatch):
    monkeypatch.setattr(sandbox, "OUTPUT_BYTES", 100_000)
    assert prints("print('x' * 99_999)", "x" * 99_999)
    assert not prints("print('x' * 100_000)", "x" * 100_000)
    start = time.monotonic()
    assert not prints("while True: print('x')", "x")
    assert time.monotonic() - start < sandbox.SECONDS


def test_processes_are_limited():
    assert prints(children(sandbox.PROCESSES - 1), "ok")
    assert not prints(children(sandbox.PROCESSES), "ok")
    assert not prints(children(sandbox.PROCESSES + 3), "ok")


def test_concurrent_gradings_each_get_the_whole_allowance():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(prints, [children(sandbox.PROCESSES - 1, seconds=0.5)] * 4, ["ok"] * 4))


@pytest.mark.parametrize("seconds", [0, 20])
def test_no_child_outlives_its_grading(monkeypatch, seconds):
    monkeypatch.setattr(sandbox, "SECONDS", 0.5)
    monkeypatch.setattr(sandbox, "READY", str(uuid.uuid4()))  # it is on each of their command lines
    assert prints(children(2, seconds), "ok") == (seconds == 0)
    assert soon(lambda: processes_named(sandbox.READY) == 0)


def test_the_sandbox_dies_with_the_grader():
    name = str(uuid.uuid4())
    script = f"from graders import sandbox; sandbox.READY = {name!r}; sandbox.run({children(2, 20)!r}, '')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as grader:
        started = soon(lambda: processes_named(name) == 6)  # the grader, two of bubblewrap, three of the program
        grader.kill()
    assert started
    assert soon(lambda: processes_named(name) == 0)


def test_files_outside_can_be_neither_read_nor_written():
    with tempfile.NamedTemporaryFile() as file:  # unlike tmp_path, any user can reach it
        os.chmod(file.name, 0o666)
        for statement in (f"open({file.name!r}).read()", f"open({file.name!r}, 'w').write('x')"):
            assert prints(attempt(statement), "refused")
            assert Path(file.name).read_text() == ""
            assert unconfined(attempt(statement)) == "done\n"


def test_the_users_folders_are_absent():
    folders = [__file__, os.path.expanduser("~/."), "/etc", "/usr/local", "/usr/src", "/proc", "/sys", "/tmp"]
    assert prints(f"import os\nprint([path for path in {folders} if os.path.exists(path)])", "[]")


@pytest.mark.parametrize(
    "statement", ["os.mkdir('/new')", "os.mkdir('/dev/new')", "os.write(os.memfd_create(''), b'x')"]
)
def test_no_memory_can_be_held_in_files(statement):
    assert prints(attempt(statement), "refused")


def test_the_environment_is_not_inherited(monkeypatch):
    monkeypatch.setenv("SGT_TEST_SECRET", "hunter2")
    program = "import os\nprint('hunter2' in os.environ.values())"
    assert unconfined(program) == "True\n"
    assert prints(program, "False")


def test_a_loopback_listener_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = attempt(f"socket.socket().connect({listener.getsockname()})")
        assert prints(program, "refused")
        assert unconfined(program) == "done\n"


@pytest.mark.parametrize("encode", [str, pack, lambda text: pack(text, protocol=2)])
def test_hidden_tests_must_pass_too(encode):
    row = {"tests": [SUM], "hidden_tests": encode(json.dumps([{"input": "2 2", "output": "4"}])), "function": None}
    code.check(row)
    assert code.grade(row, fenced(ADD))
    assert not code.grade(row, fenced("print(3)"))


@pytest.mark.parametrize(
    "row",
    [
        {"tests": [SUM], "hidden_tests": json.dumps([SUM, {"input": "2 2"}])},
        {"tests": [SUM], "hidden_tests": "not base64"},
        {"hidden_tests": pack(json.dumps([SUM, None]))},
    ],
)
def test_a_malformed_hidden_test_fails_its_problem_and_says_so(row, capsys):
    code.check(row)
    assert not code.grade(row | {"id": "p7"}, fenced(ADD))
    assert "p7 counts as failed: hidden_tests" in capsys.readouterr().err


def test_a_pickle_with_a_global_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="only one string"):
        code.unpack(pack(MakesFolder()))
    assert not (tmp_path / "ran").exists()


def test_unpacking_is_bounded(monkeypatch):
    monkeypatch.setattr(code, "UNPACKED_BYTES", 1000)
    assert code.unpack(pack("[]" + " " * 900)) == []
    with pytest.raises(UserError, match="more than 1,000 bytes"):
        code.unpack(pack("[]" + " " * 1000))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "needs tests"),
        ({"tests": [], "hidden_tests": pack("[]")}, "needs tests"),
        ({"tests": json.dumps([SUM])}, "must be a list"),
        ({"tests": [{"input": "1", "output": 1}]}, "must be a list"),
        ({"tests": [SUM], "hidden_tests": [SUM]}, "must be text"),
        ({"tests": [SUM], "function": 1}, "must be text"),
        ({"tests": [SUM], "function": "Solution.add"}, "method's name"),
        ({"tests": [SUM], "function": "add"}, "need JSON"),
        ({"hidden_tests": "not base64"}, "encoding"),
        ({"hidden_tests": pack("[]")[:-8]}, "cut short"),
    ],
)
def test_a_bad_row_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        code.check(row)


def test_nothing_runs_without_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox.probe.cache_clear()
    with pytest.raises(UserError, match="bwrap is missing: install bubblewrap"):
        code.check({"tests": [SUM]})
    with pytest.raises(UserError, match="bwrap is missing"):
        prints(ADD, "3", "1 2")


def test_a_sandbox_that_breaks_later_is_an_error_and_not_a_wrong_answer(monkeypatch):
    code.check({"tests": [SUM]})
    monkeypatch.setattr(sandbox, "command", lambda *_: ["/bin/sh", "-c", "echo no >&2; echo namespaces >&2; exit 1"])
    with pytest.raises(UserError, match=r"did not start \(no namespaces\)"):
        prints(ADD, "3", "1 2")


def test_a_process_limit_that_does_not_hold_is_refused(monkeypatch):
    command = sandbox.command
    monkeypatch.setattr(sandbox, "command", lambda *given: [w for w in command(*given) if not w.startswith("--nproc")])
    sandbox.probe.cache_clear()
    with pytest.raises(UserError, match="process limit"):
        code.check({"tests": [SUM]})


def test_a_real_livecodebench_problem(public_data):
    source = json.loads((public_data / "livecodebench_1row.jsonl").read_text())
    row = {"tests": json.loads(source["public_test_cases"]), "hidden_tests": source["private_test_cases"]}
    code.check(row)
    right = "for _ in range(int(input())):\n    print('NO' if input() in ('bca', 'cab') else 'YES')"
    memorised = fenced(f"print({row['tests'][0]['output']!r})")
    assert code.grade(row, fenced(right))
    assert code.grade({"tests": row["tests"]}, memorised)
    assert not code.grade(row, memorised)
