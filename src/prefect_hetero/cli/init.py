"""`prefect-hetero init`."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path

from prefect_hetero.errors import HeteroError

FOLDERS = ("flows", "tasks", "blocks", "deployments")

_PACKAGE = Path(__file__).resolve().parents[1]


def run(arguments: argparse.Namespace) -> None:
    target = Path(arguments.folder).expanduser()
    written, kept = 0, []
    for name, content in project_files():
        try:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise _cannot_write((target / name).parent, error) from None
        try:
            with open(target / name, "xb") as file:
                file.write(content)
            written += 1
        except FileExistsError:
            kept.append(name)
        except OSError as error:
            raise _cannot_write(target / name, error) from None
    print(f"Wrote {written} file{'s' * (written != 1)} to {target}.")
    if kept:
        print(f"Kept {len(kept)} that were there already: {', '.join(map(str, kept))}")
    print(f"To try it:\n\n  cd {shlex.quote(str(target))} && python -m deployments.serve")


def project_files() -> Iterator[tuple[Path, bytes]]:
    """List the project. A wheel holds it; in an editable install, it is the checkout's own."""
    packed = _PACKAGE / "_project"
    root = packed if packed.is_dir() else _PACKAGE.parents[1]
    if missing := [name for name in FOLDERS if not (root / name).is_dir()]:
        raise HeteroError(f"This installation lacks {root / missing[0]}. Install it again.")
    for path in sorted(path for name in FOLDERS for path in (root / name).rglob("*")):
        name = path.relative_to(root)
        if path.is_file() and not any(p.startswith((".", "__pycache__")) for p in name.parts):
            yield name, path.read_bytes()


def _cannot_write(path: Path, error: OSError) -> HeteroError:
    return HeteroError(f"Could not write {path} ({error.strerror}). Choose another folder.")
