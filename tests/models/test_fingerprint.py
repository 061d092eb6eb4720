"""A checkpoint's digest of the user's code follows all that the code computes with."""

import enum
import functools
import math
import subprocess
import sys
import threading
import types
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.metrics import fbeta_score, make_scorer

from prefect_hetero import HeteroError
from prefect_hetero.training.xgboost.checkpoints import Checkpoint
from prefect_hetero.training.xgboost.config import Hooks
from prefect_hetero.training.xgboost.fingerprint import UnknownCode


@dataclass
class Config:
    alpha: float


@dataclass(slots=True)
class Slotted:
    alpha: float


def closing_over(value):
    return lambda scores, rows: (scores, value)


def module(source, file="losses.py", **names):
    made = types.ModuleType("losses")
    vars(made).update(names)
    exec(compile(source, file, "exec"), vars(made))
    return made


def written(source, **options):
    return lambda x: module(source.replace("X", repr(x)), **options).loss


def nested(value, depth):
    return [nested(value, depth - 1)] if depth else value


def cyclic(x):
    config = Config(x)
    config.itself = config
    return closing_over(config)


# Each makes an objective from a number.
OBJECTIVES = {
    "dataclass": lambda x: closing_over(Config(x)),
    "slots": lambda x: closing_over(Slotted(x)),
    "namespace": lambda x: closing_over(types.SimpleNamespace(alpha=x)),
    "named tuple": lambda x: closing_over(namedtuple("Pair", "a b" if x < 0.5 else "b a")(1, 2)),
    "enum": lambda x: closing_over(enum.Enum("Level", {"ALPHA": x}).ALPHA),
    "series": lambda x: closing_over(pd.Series({"a": x})),
    "frame": lambda x: closing_over(pd.DataFrame({"text": [str(x)]})),
    "objects": lambda x: closing_over(np.array([Config(x)])),
    "shape": lambda x: closing_over(np.arange(6).reshape((2, 3) if x < 0.5 else (3, 2))),
    "dict order": lambda x: closing_over(dict.fromkeys("ab" if x < 0.5 else "ba")),
    "default dict": lambda x: closing_over(defaultdict(lambda: x)),
    "set": lambda x: closing_over({"a", "b", "c", (x,)}),
    "deep": lambda x: closing_over(nested(x, 30)),
    "cycle": cyclic,
    "builtin": lambda x: closing_over(math.exp if x < 0.5 else math.log),
    "ufunc": lambda x: closing_over(np.exp if x < 0.5 else np.log),
    "generator": lambda x: closing_over(np.random.default_rng(int(10 * x))),
    "scorer": lambda x: closing_over(make_scorer(fbeta_score, beta=x)),
    "vectorized": lambda x: np.vectorize(lambda scores, rows: scores * x),
    "cached": lambda x: functools.cache(lambda scores, rows: x),
    "context decorator": lambda x: np.errstate(all="ignore")(lambda scores, rows: x),
    "module attribute": lambda x: (
        module("loss = lambda s, r: settings.A", settings=module(f"A = {x}")).loss
    ),
    "function attribute": written("def loss(s, r): return loss.alpha\nloss.alpha = X"),
    "inner global": written("A = X\ndef loss(s, r): return [A * each for each in s]"),
    "class attribute": written("class C: alpha = X\ndef loss(s, r): return C.alpha"),
    "base class": written(
        "class B:\n  def __call__(self, s, r): return X\nclass C(B): pass\nloss = C()"
    ),
    "property": written(
        "class C:\n  a = property(lambda self: X)\n  def f(self, s, r): return self.a\nloss = C().f"
    ),
    "installed": written("def loss(s, r): return X", file="/env/site-packages/losses.py"),
}


def digests():
    return {name: Hooks(make(0.1)).fingerprint() for name, make in OBJECTIVES.items()}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_another_setting_gives_another_digest(name):
    first, same, other = (Hooks(OBJECTIVES[name](x)).fingerprint() for x in (0.1, 0.1, 0.9))
    assert first == same != other


@pytest.mark.slow
def test_the_digests_are_the_same_in_another_process():
    code = f"from {__name__} import digests; print(digests())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert printed.stdout.strip() == str(digests()), printed.stderr


def test_the_digest_survives_the_trip_to_a_worker():
    hooks = Hooks(OBJECTIVES["base class"](0.1), OBJECTIVES["dataclass"](0.1))
    assert cloudpickle.loads(hooks.pickled()).fingerprint() == hooks.fingerprint()


@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        (closing_over(threading.Lock()), "refers to a lock, whose state is hidden"),
        (written("def loss(s, r): import settings")(0), "loss imports settings as it runs"),
        (written("def loss(s, r): return globals()['A']")(0), "loss calls `globals`"),
        (closing_over([[] for _ in range(100_001)]), "more than 100,000 objects"),
        (closing_over(nested(0, 500)), "nested too deeply"),
    ],
)
def test_code_that_cannot_be_followed_has_no_digest(objective, reason):
    with pytest.raises(UnknownCode, match=reason):
        Hooks(objective).fingerprint()


VERSION_1 = """
import numpy as np, xgboost
SCALE = 3.0
def objective(scores, rows):
    errors = scores - rows.get_label()
    return errors / np.sqrt(1 + errors * errors / SCALE), np.ones(len(errors))
class Stop(xgboost.callback.TrainingCallback):
    def __init__(self, at):
        super().__init__()
        self.at = at
    def after_iteration(self, model, epoch, log):
        return epoch == self.at
def closing_over(value):
    return lambda scores, rows: (scores, value)
"""


def check_against(digest, hooks, saved_sets=None, sets=None):
    saved = {"code": digest, "data": [saved_sets or {}, ["rows"]]}
    current = {"code": hooks.fingerprint(), "data": [sets or {}, ["rows"]]}
    Checkpoint(xgboost.Booster(), {}, saved).check_origin(current, "the folder")


def test_empty_evals_continue_a_checkpoint_that_scored_only_the_training_rows():
    hooks = Hooks()
    check_against(hooks.fingerprint(), hooks, saved_sets={"train": 0}, sets={})
    for saved_sets, sets in [({"valid": 0}, {}), ({}, {"train": 0})]:
        with pytest.raises(HeteroError, match="made from other data, so"):
            check_against(hooks.fingerprint(), hooks, saved_sets, sets)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="0.1.0 made these with Python 3.11")
def test_a_digest_of_version_1_counts_only_if_it_covered_everything():
    code = module(VERSION_1)
    check_against("41c61b16d71a8c8d", Hooks(code.objective, callbacks=[code.Stop(5)]))
    with pytest.raises(HeteroError, match="code that cannot be shown to be the same"):
        check_against("c014e224ef460e02", Hooks(code.closing_over(Config(0.1))))
