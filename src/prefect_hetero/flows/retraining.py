"""The flow that trains on each day's data, and keeps `latest` pointing at the model to use."""

import datetime
import itertools
import math
import re
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from uuid import uuid4
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect import get_run_logger
from prefect.runtime import flow_run
from pydantic import Field

from prefect_hetero.data.formats.output import names_a_file
from prefect_hetero.errors import HeteroError
from prefect_hetero.execution.session import flow_context
from prefect_hetero.flows.preparing import PREPARE_NOTE, RowReader, mismatch_warning
from prefect_hetero.flows.settings import (
    Cluster,
    Count,
    Options,
    Paths,
    Storage,
    StorageOptions,
    ready_flow,
    storage_arguments,
)
from prefect_hetero.flows.training import (
    check_settings,
    column_arguments,
    folder_at,
    output_folder,
    train_and_save,
    write_reports,
)
from prefect_hetero.inference.evaluation import evaluate
from prefect_hetero.models.files import Folder, Latest
from prefect_hetero.models.loading import load_model
from prefect_hetero.models.model import Model
from prefect_hetero.report.current import reach
from prefect_hetero.training.xgboost.matrix import make_dmatrix
from prefect_hetero.utils.urls import redact
from prefect_hetero.utils.waiting import wait_until

LATEST = "latest"
_MARKER = "_SUCCESS"
_MAX_POLL_SECONDS = 30
_DATE = re.compile(r"\{date(?::([^{}]+))?\}")


@ready_flow("hetero-retrain")
def retrain_flow(
    data: Paths,
    label: str,
    out: str,
    valid: Paths | None = None,
    date: datetime.date | None = None,
    timezone: str = "UTC",
    success_wait_seconds: Annotated[float, Field(ge=0)] | None = None,
    min_rows: Count = 1,
    compare: Literal["auc", "logloss", "accuracy", "rmse", "mae"] | None = None,
    tolerance: Annotated[float, Field(ge=0)] = 0,
    rounds: Count = 100,
    params: Options | None = None,
    early_stopping_rounds: Count | None = None,
    features: list[str] | None = None,
    exclude: list[str] | None = None,
    weight: str | None = None,
    prepare: str | None = None,
    cluster: Cluster = None,
    storage: Storage = None,
    storage_options: StorageOptions = None,
    read_options: Options | None = None,
    performance_report: bool = False,
) -> dict[str, Any]:
    """Train on a day's data in a folder of its own, and move `latest` there if the checks pass.

    Args:
        data: The training rows: a file, folder, glob or URL, or several. `{date}` becomes the
            day, as does `{date:%Y/%m/%d}` in a format of your own.
        label: The column to predict.
        out: The folder or URL that holds `latest`, and a folder for each run under `runs`.
        valid: Rows to score after each round and to compare on, given like the training rows.
        date: The day to train for, in a backfill. Leave empty for the day before the run's
            scheduled start.
        timezone: The time zone in which days are counted, such as Europe/Berlin.
        success_wait_seconds: How long to wait for a `_SUCCESS` file beside the training rows,
            and beside dated validation rows. Leave empty to need none.
        min_rows: Fail if there are fewer training rows than this.
        compare: Fail if by this metric, on the validation rows, the new model is worse than the
            current one. Leave empty not to compare.
        tolerance: By what fraction of the current score the new one may be worse, such as 0.01.
        rounds: How many boosting rounds to train.
        params: XGBoost's parameters. The objective is inferred from the label if none is given.
        early_stopping_rounds: Stop after this many rounds with no better validation score.
        features: The columns to predict from. Leave empty for all the others.
        exclude: Columns that are not features.
        weight: The column of row weights.
        prepare: Your feature step, as "module:function". It takes and returns a Dask dataframe.
        cluster: A cluster Block, or its "type-slug/name". Leave empty to use this machine.
        storage: The Block with the store's credentials, or its "type-slug/name".
        storage_options: Further options for the store, as fsspec takes them. Keep any that are
            secret in a Secret Block.
        read_options: Further arguments of read_data, such as format, sep or dtypes. A table's
            version applies only to the training rows.
        performance_report: Also write Dask's performance report to the run's folder.

    Returns:
        The content of `report.json`, and whether `latest` has moved.
    """
    check_settings(cluster, params, early_stopping_rounds, valid)
    if compare and not valid:
        raise HeteroError("Comparing models needs validation data. Give it as `valid`.")
    now = datetime.datetime.now(datetime.UTC)
    day = day_of(date, flow_run.scheduled_start_time, now, timezone)
    if dated(out, day) != out or not out.strip():
        raise HeteroError("`out` must name one folder, with no {date}: it holds all days' runs.")
    training = [dated(path, day) for path in _as_list(data)]
    validation = [dated(path, day) for path in _as_list(valid)]
    credentials = storage_arguments(storage, storage_options)
    reader = RowReader(prepare, credentials, read_options)
    get_run_logger().info("Training for %s (%s).", day, timezone)

    root = folder_at(out, credentials)
    # Fail on a damaged pointer before training, not after it.
    reach(root, _read_latest)
    if success_wait_seconds is not None:
        daily = [path for path in validation if path not in _as_list(valid)]
        _wait_for_markers([*training, *daily], credentials, success_wait_seconds)
    this = Latest(f"runs/{day}-{now:%Y%m%dT%H%M%SZ}-{uuid4().hex[:6]}", day, now)
    columns = column_arguments(label, features, exclude, weight)
    with output_folder(root.child(this.folder).url, credentials, performance_report) as target:
        matrix = make_dmatrix.submit(reader.submit(training), **columns)
        valid_rows = reader.submit(validation, validation=True) if validation else None
        if (found := matrix.result().num_row()) < min_rows:
            raise HeteroError(
                f"Training needs {min_rows:,} rows, but {day} has {found:,}. `{LATEST}` stays as "
                "it is. Run again once the data is complete, or lower `min_rows`."
            )
        model = train_and_save(
            matrix,
            None if valid_rows is None else make_dmatrix.submit(valid_rows, **columns),
            target,
            reader,
            params=params,
            rounds=rounds,
            early_stopping_rounds=early_stopping_rounds,
            resume=False,
        )
        # Another run may have finished meanwhile.
        current, comparison = reach(root, _read_latest), None
        if compare and current and this.follows(current):
            current_folder = root.child(current.folder)
            scoring = {"frame": valid_rows, "label": label, "weight": weight or None}
            comparison = _compare(model, current_folder, scoring, reader, compare, tolerance)
        report = write_reports(model, target, date=str(day), comparison=comparison)

    if comparison and not comparison["passed"]:
        raise HeteroError(
            f"The new model's {compare} is {comparison['new']:.5g}, but the current one's is "
            f"{comparison['current']:.5g}, so `{LATEST}` stays as it is. The new one is in "
            f"{target}. To accept it anyway, run again with a higher `tolerance`."
        )
    latest = reach(root, _advance_latest, this)
    if latest == this:
        get_run_logger().info("`%s` now points at %s.", LATEST, target)
    else:
        get_run_logger().info("`%s` stays at a newer model, of %s.", LATEST, latest.day)
    return report | {"is_latest": latest == this}


def _as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) and paths else list(paths or ())


def _wait_for_markers(paths: list[str], credentials: Mapping[str, Any], seconds: float) -> None:
    """Wait for `_SUCCESS` beside each path. All paths share the one timeout."""
    started = time.monotonic()
    for url in dict.fromkeys(map(marker_folder, paths)):
        folder = folder_at(url, credentials)
        if not _wait_for_marker(folder, seconds - (time.monotonic() - started)):
            raise HeteroError(
                f"There is no {_MARKER} in {folder} after {seconds:g} s, so its data may be "
                f"incomplete. `{LATEST}` stays as it is. Run again once the data is there."
            )


def _wait_for_marker(folder: Folder, timeout: float) -> bool:
    """Poll from a CPU worker, because that is where the rows will be read."""
    client, polls = flow_context("retrain_flow").client, itertools.count(1)

    def has_marker() -> bool:
        return _MARKER in client.submit(Folder.names, folder, pure=False).result()

    def back_off(longest: float) -> None:
        if (poll := next(polls)) == 1:
            get_run_logger().info("Waiting up to %.0f s for %s in %s.", timeout, _MARKER, folder)
        time.sleep(min(0.5 * poll, longest))

    return wait_until(has_marker, timeout, interval=_MAX_POLL_SECONDS, sleep=back_off)


def _compare(
    model: Model,
    current_folder: Folder,
    scoring: dict[str, Any],
    reader: RowReader,
    metric: str,
    tolerance: float,
) -> dict[str, Any]:
    """Score the new model and the current one on the same rows."""

    def score(one: Model) -> float:
        return float(evaluate.submit(one, metrics=[metric], **scoring).result()[metric])

    new = score(model)
    try:
        current = reach(current_folder, load_model)
        if warning := mismatch_warning(current.notes.get(PREPARE_NOTE, ""), reader.prepare):
            get_run_logger().warning("Scoring the current model: %s", warning)
        old = score(current)
    except HeteroError as error:
        raise HeteroError(
            f"The current model, in {current_folder}, cannot be scored on these validation rows: "
            f"{error} `{LATEST}` stays as it is. To replace it without a comparison, run once with "
            "`compare` empty."
        ) from None
    get_run_logger().info("The new model's %s is %.5g; the current one's, %.5g.", metric, new, old)
    passed = is_good_enough(metric, new, old, tolerance)
    return {
        "metric": metric,
        "new": new,
        "current": old,
        "against": str(current_folder),
        "passed": passed,
    }


def _read_latest(root: Folder) -> Latest | None:
    if LATEST not in root.names():
        return None
    try:
        stored = root.read(LATEST)
    except IsADirectoryError:
        stored = b""
    return Latest.from_bytes(stored, str(root.child(LATEST)))


def _advance_latest(root: Folder, this: Latest) -> Latest:
    """Point `latest` at a run, unless it points at a newer one. Return where it points."""
    if (current := _read_latest(root)) and not this.follows(current):
        return current
    root.write({LATEST: this.to_bytes()})
    return this


def day_of(
    given: datetime.date | None, scheduled: datetime.datetime, now: datetime.datetime, timezone: str
) -> datetime.date:
    """Return the day to train for: the one given, or else the day before the scheduled start."""
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise HeteroError(
            f"There is no time zone {timezone!r}. Name one such as 'UTC' or 'Europe/Berlin'."
        ) from None
    day = given or scheduled.astimezone(zone).date() - datetime.timedelta(days=1)
    if day > (today := now.astimezone(zone).date()):
        # `latest` never moves to an earlier day, so a mistyped year would block all later runs.
        raise HeteroError(f"The date {day} is in the future: in {timezone} it is {today}.")
    return day


def dated(path: str, day: datetime.date) -> str:
    """Fill in `{date}`, or `{date:FORMAT}` as `strftime` takes it.

    >>> dated("s3://lake/{date:%Y/%m}/day={date}/", datetime.date(2026, 3, 1))
    's3://lake/2026/03/day=2026-03-01/'
    """
    filled = _DATE.sub(lambda found: day.strftime(found[1] or "%Y-%m-%d"), path)
    if re.search(r"\{\s*date\b", filled, re.IGNORECASE):
        raise HeteroError(
            f"{redact(path)} has a placeholder that is neither {{date}} nor {{date:FORMAT}}."
        )
    return filled


def marker_folder(path: str) -> str:
    """Return the folder whose `_SUCCESS` file marks a file, folder or glob as complete.

    >>> marker_folder("lake/day=1/*/part-*.csv"), marker_folder("a/b.csv.gz"), marker_folder("a/")
    ('lake/day=1', 'a', 'a')
    """
    if wildcard := re.search(r"[*?[]", path):
        path = path[: wildcard.start()]
    elif path.endswith("/") or not names_a_file(path):
        return path.rstrip("/") or "/"
    return path.rpartition("/")[0] or ("/" if path.startswith("/") else ".")


def is_good_enough(metric: str, new: float, current: float, tolerance: float) -> bool:
    """Return whether a score is no worse than the current one, within a relative tolerance."""
    if not math.isfinite(new) or not math.isfinite(current):
        return math.isfinite(new)
    loss = current - new if metric in ("auc", "accuracy") else new - current
    return loss <= tolerance * abs(current)
