"""`prefect-hetero init` writes the four root folders, from a checkout and from a wheel."""

import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from prefect_hetero.cli import main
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

    command = [sys.executable, "-m", "prefect_hetero", "init", "my project"]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    (installed / "prefect_hetero/_project/tasks/from_the_wheel.py").touch()
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=60)
    (tmp_path / "my project/tasks/from_the_wheel.py").unlink()
    assert files_in(tmp_path / "my project") == files_in(REPOSITORY)


def test_a_second_run_overwrites_nothing_and_restores_what_is_missing(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    assert files_in(tmp_path) == files_in(REPOSITORY)
    (tmp_path / "deployments/prefect.yaml").write_text("mine")
    (tmp_path / "blocks/save.py").unlink()

    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "deployments/prefect.yaml").read_text() == "mine"
    assert (tmp_path / "blocks/save.py").exists()
    assert "Wrote 1 file" in capsys.readouterr().out

    assert main(["init", str(tmp_path / "blocks/save.py")]) == 1
    assert "Could not write" in capsys.readouterr().err
