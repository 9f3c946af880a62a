"""Which code made a result: the version, the commit, and a checksum of each file that a script imports."""

import ast
import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from runtime.files import fingerprint
from runtime.flags import ROOT

VERSION = "0.4.0"  # as in pyproject.toml. Raise it with every release, so that an upgrade is not taken for an edit


class WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@cache
def analyse(source: bytes) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """A checksum that ignores comments, docstrings and layout, and the import statements."""
    tree = WithoutDocstrings().visit(ast.parse(source))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    return fingerprint(ast.unparse(tree)), imports


def imported(file: Path, folders: list[Path]) -> Iterator[Path]:
    """The files in these folders that a file's import statements can name."""
    for node in analyse(file.read_bytes())[1]:
        level, module = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        for folder in [file.parents[level - 1]] if level else folders:
            for alias in node.names:
                path = folder
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    path /= part
                    yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def checksums(script: Path, *more_folders: Path) -> dict[Path, str]:
    """Of a script, and of all that it imports from beside it, from PYTHONPATH or from these folders."""
    files = [script.resolve()]
    folders = [files[0].parent, *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    for file in files:  # which grows as we go
        found = dict.fromkeys(imported(file, [*folders, *more_folders]))
        files += [new for new in found if new not in (*files, ROOT / "prepare.py")]  # data counts by its contents
    return {file: analyse(file.read_bytes())[0] for file in files}


def code_of(script: Path) -> dict[str, str]:
    """A command's own files and the project's, by their names within the project."""
    homes, found = (script.resolve().parent, ROOT), checksums(script, ROOT).items()
    return {str(file.relative_to(home)): value for home in homes for file, value in found if home in file.parents[:2]}


def provenance() -> dict[str, Any]:
    """The project's version and, in a checkout, its commit and whether any tracked file differs from that."""

    def git(*words: str) -> str:
        return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True).stdout.strip()

    commit = git("rev-parse", "HEAD") if (ROOT / ".git").exists() and shutil.which("git") else None
    return {"version": VERSION, "commit": commit, "clean": not git("status", "--porcelain", "-uno") if commit else None}
