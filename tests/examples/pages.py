"""Reads the Python examples from the README and the docs, and runs them as they are written."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest
from prefect import flow

from tests.support import REPOSITORY

PAGES = {
    path.stem: path
    for pattern in ("*.md", "docs/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
}

_BLOCK = re.compile(r"^ *(```+|~~~+) *(?:python3?|py)\b[^\n]*\n(.*?)^ *\1", re.I | re.M | re.S)


def blocks_in(markdown):
    return [dedent(found[2]) for found in _BLOCK.finditer(markdown)]


def runs(page, number):
    """Make a page's Python block the test's `example` fixture. Blocks are numbered from 1."""
    return pytest.mark.parametrize("example", [(page, number)], ids=[page], indirect=True)


@dataclass
class Outcome:
    """The results of running an example.

    Attributes:
        names: The variables that it defined.
        values: The values of its expression statements, which a notebook would display.
    """

    names: dict
    values: list

    def __getitem__(self, name):
        return self.names[name]


@dataclass
class Example:
    """One block of a page, and the working folder in which it runs."""

    source: str
    folder: Path
    was_used: bool = False

    def move(self, root):
        """Redirect paths under `root`, where a test must not write, to the test's own folder."""
        assert f'"{root}/' in self.source, f"The example has no path under {root}"
        (moved := self.folder / root.lstrip("/")).mkdir(parents=True)
        self.source = self.source.replace(f'"{root}/', f'"{moved}/')
        return moved

    def write(self, name="example.py"):
        (file := self.folder / name).parent.mkdir(exist_ok=True)
        file.write_text(self.source)
        self.was_used = True
        return file

    def run(self, **assumed):
        """Run the example like a script. `assumed` has the names it uses without defining."""
        file, outcome = str(self.write()), Outcome({"__name__": "__main__", **assumed}, [])
        for statement in ast.parse(self.source).body:
            if isinstance(statement, ast.Expr):
                code = compile(ast.Expression(statement.value), file, "eval")
                outcome.values.append(eval(code, outcome.names))
            else:
                exec(compile(ast.Module([statement], []), file, "exec"), outcome.names)
        return outcome


def in_a_flow(runner, function):
    """Call a function as the body of a flow, for code snippets that must run inside one."""
    return flow(function, name="example", task_runner=runner)()
