"""After a training, summarizes the model's predictions on the workers, for the model card."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xgboost
from distributed import get_worker, secede
from distributed.comm import get_address_host

from prefect_hetero.data.devices import is_on_gpu, moved
from prefect_hetero.dataset import disk
from prefect_hetero.dataset.dataset import Dataset
from prefect_hetero.dataset.partitions import Partition
from prefect_hetero.diagnostics.progress import warn
from prefect_hetero.models.booster_files import load_booster
from prefect_hetero.models.boosters import XGBoostEngine
from prefect_hetero.models.diagnostics import Summarized, Summary, summarized_score, to_json
from prefect_hetero.placement.confinement import release, this_task_is_cancelled
from prefect_hetero.placement.context import PlacementContext
from prefect_hetero.training.worker_group import WorkerGroup, WorkerLost, release_cached_memory
from prefect_hetero.training.xgboost.attempt import Inputs, inputs_for
from prefect_hetero.training.xgboost.config import TrainConfig
from prefect_hetero.training.xgboost.failures import first_line
from prefect_hetero.training.xgboost.parameters import choose_device
from prefect_hetero.training.xgboost.rank import thread_count

# Of a larger set, a sample of about this many rows is scored. On a CPU, scoring millions would
# add seconds to the training.
MAX_ROWS = 200_000
_RARE_SHARE = 0.1
_BATCH_BYTES = 2**23


@dataclass(frozen=True)
class SummaryConfig:
    """What the workers are given for a summary.

    Attributes:
        booster: The trained model's file.
        params: The training's parameters, with its device.
        share: The fraction of the rows to score.
    """

    booster: bytes = field(repr=False)
    params: dict[str, Any]
    score: Summarized
    share: float


def diagnose(
    booster: xgboost.Booster,
    config: TrainConfig,
    datasets: Sequence[Dataset],
    inputs: Inputs,
    context: PlacementContext,
) -> dict[str, Any]:
    """Return the diagnostics of the last evaluated set. A failure costs only those.

    `inputs` are the partitions that the ranks had, so that none of them has to move again.
    """
    if not (config.sets and (score := summarized_score(XGBoostEngine(booster)))):
        return {}
    name, index = list(config.sets.items())[-1]
    dataset, futures = datasets[index], {}
    try:
        ranks = [worker for worker in context.workers() if worker.address in inputs]
        if len(ranks) < len(inputs):
            raise WorkerLost("A worker was lost.")
        group = WorkerGroup.discover(context, "training", ranks or None)
        partitions = {at: of_worker[index] for at, of_worker in inputs.items()} or {
            at: inputs_for(refs, dataset.tier, at, group)
            for at, refs in dataset.assign_fairly(group.addresses, context).items()
        }
        params = config.params | {"device": choose_device(config.params, group.has_gpus)}
        share = MAX_ROWS / dataset.statistics.rows
        settings = SummaryConfig(bytes(booster.save_raw("ubj")), params, score, share)
        hosts = Counter(map(get_address_host, partitions))
        for at, own in partitions.items():
            on_host = hosts[get_address_host(at)]
            futures[at] = group.submit(at, train_xgboost_summary, settings, on_host, own)
        group.wait(futures.values())
        summary = Summary.merged([future.result() for future in futures.values()])
        return to_json(summary, name, dataset.statistics.rows)
    except Exception as error:
        warn(f"The model card will have no charts of the set {name!r}: {first_line(error)}")
        return {}
    finally:
        release(futures.values())


def train_xgboost_summary(
    config: SummaryConfig, on_host: int, partitions: list[Partition]
) -> Summary | None:
    """Score this worker's partitions in batches, on the device that the model was trained on."""
    secede()
    on_gpu, booster = config.params["device"] == "cuda", load_booster(config.booster)
    booster.set_param({"nthread": thread_count(config.params, on_host)})
    engine, scored = XGBoostEngine(booster), []
    for partition in partitions:
        labels = moved(partition["label"], False)
        chosen, scales = sample_rows(labels, config.share, config.score == "probability")
        weights = _take(partition["weight"], chosen, False) if "weight" in partition else 1
        predicted = [np.empty(0, "float32")]
        for batch in _batches(partition, chosen):
            if this_task_is_cancelled():
                return None
            margins = partition.get("base_margin")
            margins = None if margins is None else _take(margins, batch, on_gpu)
            scores = engine.score(_take(partition["data"], batch, on_gpu), config.score, margins)
            predicted.append(moved(scores, False)[:, 0])
            disk.release_pages(partition)
        scored.append((labels[chosen], np.concatenate(predicted), scales * weights))
    if on_gpu:
        release_cached_memory(get_worker())
    if not scored:
        return None
    return Summary.of(config.score, *map(np.concatenate, zip(*scored, strict=True)))


def sample_rows(labels: Any, share: float, is_binary: bool) -> tuple[Any, Any]:
    """Return the ascending indices of a share of the rows, and how many rows each stands for.

    A rare class of a binary label gets up to half as many rows again, so it is often there in full.
    """
    wanted = max(round(len(labels) * share), 2)
    if wanted >= len(labels):
        return np.arange(len(labels)), np.ones(len(labels))
    random = np.random.default_rng(len(labels))

    def spread(rows: int, count: int) -> tuple[Any, Any]:
        # A random row from each of `count` runs, as a fixed step could match a period in the data.
        edges = np.arange(count + 1) * rows // max(count, 1)
        return random.integers(edges[:-1], edges[1:]), np.diff(edges).astype("float64")

    chosen, scales = spread(len(labels), wanted)
    if not is_binary:
        return chosen, scales
    is_positive = labels > 0.5
    is_rare = is_positive if 2 * np.count_nonzero(is_positive) < len(labels) else ~is_positive
    if np.count_nonzero(is_rare) > _RARE_SHARE * len(labels):
        return chosen, scales
    rare, is_common = np.flatnonzero(is_rare), ~is_rare[chosen]
    places, rare_scales = spread(len(rare), min(len(rare), wanted // 2))
    chosen = np.concatenate([chosen[is_common], rare[places]])
    order = np.argsort(chosen, kind="stable")
    return chosen[order], np.concatenate([scales[is_common], rare_scales])[order]


def _batches(partition: Partition, chosen: Any) -> Iterator[Any]:
    """Split the chosen rows. Off the GPU, a batch may read all rows between its first and last."""
    rows, features = partition["data"].shape
    step = max(_BATCH_BYTES // (4 * features), 1)
    if is_on_gpu(partition["data"]):
        cuts = np.arange(step, len(chosen), step)
    else:
        cuts = np.searchsorted(chosen, np.arange(step, rows, step))
    return filter(len, np.split(chosen, cuts))


def _take(array: Any, indices: Any, on_gpu: bool) -> Any:
    """Return some rows of an array that is in GPU memory, in host memory or on disk."""
    start, stop = (int(indices[0]), int(indices[-1]) + 1) if len(indices) else (0, 0)
    rows = array[start:stop]
    if len(rows) > len(indices):
        rows = rows[moved(indices - start, is_on_gpu(rows))]
    return moved(rows, on_gpu)
