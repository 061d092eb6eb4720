"""Writes the generated rows that the deployments use at first: `python -m deployments.samples`."""

from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

from tasks.generated import generate
from tasks.made_up import write_flights, write_made_up

SAMPLE = Path(__file__).resolve().parents[1] / "sample"


def write_samples() -> None:
    """Write what is missing: a training set, a validation set, and the days around today."""
    today = datetime.now(UTC).date()
    days = [today + timedelta(days=offset) for offset in range(-3, 4)]
    sets = {"train": (20, 0), "valid": (4, 1)} | {f"days/{d}": (8, d.toordinal()) for d in days}
    for name, (files, seed) in sets.items():
        if not (marker := SAMPLE / name / "_SUCCESS").exists():
            generate(marker.parent, files, rows=1_000, seed=seed)
            marker.touch()
    if not (marker := SAMPLE / "higgs/_SUCCESS").exists():
        write_made_up(SAMPLE)
        marker.touch()
    # The flow that reads this table needs the extra `delta` too.
    if find_spec("deltalake") and not (SAMPLE / "flights").exists():
        write_flights(SAMPLE / "flights")


if __name__ == "__main__":
    write_samples()
    print(f"The generated rows are in {SAMPLE}")
