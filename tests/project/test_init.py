"""`prefect-hetero init` writes the four root folders, from a checkout and from a wheel."""

import os
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.project.helpers import init
from tests.support import REPOSITORY


def files_in(root):
    found = [
        p
        for name in ("flows", "tasks", "blocks", "deployments")
        for p in (root / name).rglob("*.*")
    ]
    return {p.relative_to(root): p.read_bytes() for p in found if "__pycache__" not in p.parts}


def test_a_wheel_writes_the_project_without_installing_its_folders_as_packages(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(installed := tmp_path / "installed")
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"prefect_hetero"}

    environment = os.environ | {"PYTHONPATH": str(installed)}
    (installed / "prefect_hetero/_project/tasks/from_the_wheel.py").touch()
    assert init("my project", cwd=tmp_path, env=environment).returncode == 0
    (tmp_path / "my project/tasks/from_the_wheel.py").unlink()
    assert files_in(tmp_path / "my project") == files_in(REPOSITORY)


def test_a_second_run_overwrites_nothing_and_restores_what_is_missing(tmp_path):
    assert init(tmp_path).returncode == 0
    assert files_in(tmp_path) == files_in(REPOSITORY)
    (tmp_path / "deployments/prefect.yaml").write_text("mine")
    (tmp_path / "blocks/save.py").unlink()

    assert "Wrote 1 file to" in init(tmp_path).stdout
    assert (tmp_path / "deployments/prefect.yaml").read_text() == "mine"
    assert (tmp_path / "blocks/save.py").exists()

    refused = init(tmp_path / "blocks/save.py")
    assert (refused.returncode, refused.stderr[:22]) == (1, "Error: Could not write")
