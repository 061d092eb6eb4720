"""Rules for the source that neither ruff nor import-linter can express."""

import ast
import re
import sys
import tomllib
from importlib import import_module, metadata
from pathlib import Path

from prefect import Task

import prefect_hetero
from prefect_hetero.placement.builtin import builtin_of

ROOT = Path(__file__).parents[2]
PACKAGE = Path(prefect_hetero.__file__).parent
SOURCES = [path for path in PACKAGE.rglob("*.py") if "_project" not in path.parts]
# These come with dask-cudf, in the build for the extra's CUDA version.
RAPIDS = {"cuda", "cudf", "cupy", "dask_cuda", "dask_cudf", "rmm"}


def imported_by(path):
    """List the dotted names that a file imports from other packages."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    own = {*sys.stdlib_module_names, "prefect_hetero"}
    return [name for name in names if name.partition(".")[0] not in own]


def normal(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")


def test_private_modules_and_arguments_of_dependencies_appear_in_compat_alone():
    found = []
    for path in SOURCES:
        if "_compat" not in path.parts:
            names = [name for name in imported_by(path) if re.search(r"\._[^_]|dask_expr", name)]
            names += re.findall(r"\b_sync=", path.read_text())
            found += [f"{path.relative_to(PACKAGE)}: {name}" for name in names]
    assert not found


def test_all_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {normal(name) for group in [project["dependencies"], *extras] for name in group}
    providers = metadata.packages_distributions()
    imported = {name.partition(".")[0] for path in SOURCES for name in imported_by(path)} - RAPIDS
    assert {"dask", "tblib"} <= imported
    assert not [
        name for name in imported if declared.isdisjoint(map(normal, providers.get(name, [name])))
    ]


def test_every_task_of_the_package_is_declared_as_builtin():
    paths = [path for path in SOURCES if re.search(r"(?m)^@task\b", path.read_text())]
    names = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths]
    values = [value for name in names for value in vars(import_module(name)).values()]
    tasks = {value.name: value for value in values if isinstance(value, Task)}
    assert {"read_data", "train_xgboost"} <= tasks.keys()
    assert not [name for name, task in tasks.items() if not builtin_of(task.fn)]


def test_the_docs_list_every_compat_module():
    page = (ROOT / "docs" / "compatibility.md").read_text()
    assert not [
        path.name for path in PACKAGE.glob("_compat/[!_]*.py") if f"`{path.name}`" not in page
    ]
