"""Generated data for each kind of XGBoost task, and single-process XGBoost to compare with."""

from dataclasses import dataclass, field

import dask.dataframe as dd
import numpy as np
import pandas as pd
import xgboost

ROUNDS = 12
NUMBERS = ["a", "b", "size[m]"]
CITIES = ["Århus", "Bern", "Cork", "Delft", "Évora", "Faro"]


def rows(count, seed):
    """Return rows with a label for every task. They are sorted by city, so partitions differ."""
    random = np.random.default_rng(seed)
    a, b, size = random.standard_normal((3, count))
    city = np.sort(random.integers(len(CITIES), size=count))
    signal = a + b * size + np.array([2, -1, 0, 1, -2, 0.5])[city]
    value = signal + 0.3 * random.standard_normal(count)
    frame = pd.DataFrame(
        {
            "a": np.where(random.random(count) < 0.05, np.nan, a),
            "b": b,
            "size[m]": size,
            "city": np.where(random.random(count) < 0.03, None, np.array(CITIES)[city]),
            "value": value,
            "yes": (value > 0).astype("int8"),
            "answer": np.where(value > 0, "yes", "no"),
            "band": np.array(["low", "mid", "high"])[np.digitize(value, [-1, 1])],
            "grade": np.digitize(value, [-1, 0, 1, 2]),
            "query": [f"q{n}" for n in random.integers(count // 20, size=count)],
            "weight": np.where(value > 1, 5.0, 1.0),
            "offset": signal - a,
        }
    )
    frame["query_weight"] = 1.0 + frame["query"].str.len()
    return frame.set_axis(pd.Index(random.permutation(count) // 2, name="id"))


TRAIN, VALID = rows(3000, seed=0), rows(1200, seed=1).query("city != 'Bern'")


def spread(frame, partitions=3):
    return dd.from_pandas(frame, npartitions=partitions, sort=False)


def pseudo_huber(scores, matrix):
    errors = scores - matrix.get_label()
    scale = np.sqrt(1 + (errors / 3) ** 2)
    return errors / scale, 1 / scale**3


def mean_miss(scores, matrix):
    return "miss", float(abs(scores - matrix.get_label()).mean())


@dataclass(frozen=True)
class Case:
    """`params` is what plain XGBoost needs, and `given` what we are given, if that is less."""

    label: str
    metric: str
    params: dict
    given: dict | None = None
    features: tuple = (*NUMBERS, "city")
    columns: dict = field(default_factory=dict)
    hooks: dict = field(default_factory=dict)

    def matrix_options(self):
        return {"label": self.label, "features": list(self.features), **self.columns}

    def train_options(self):
        params = dict(self.params if self.given is None else self.given)
        return {"params": params, "rounds": ROUNDS, **self.hooks}

    def plain_matrix(self, frame, for_training=False):
        extra = {k: frame[name].to_numpy() for k, name in self.columns.items() if k != "group"}
        if "group" in self.columns:
            extra = {}
            if for_training:
                frame = frame.sort_values("query")
                extra = {"qid": frame["query"].factorize()[0]}
                extra["weight"] = frame.groupby("query")["query_weight"].first().to_numpy()
        table = frame[list(self.features)].rename(columns={"size[m]": "size_m_"})
        if "city" in table:
            table["city"] = pd.Index(sorted(CITIES)).get_indexer(table["city"])
            table["city"] = table["city"].where(table["city"] >= 0).to_numpy()
        label = frame[self.label]
        label = label if label.dtype.kind in "if" else pd.factorize(label, sort=True)[0]
        types = ["c" if name == "city" else "float" for name in table]
        names = list(table)
        return xgboost.DMatrix(
            table.to_numpy("float32"), label, feature_names=names, feature_types=types, **extra
        )

    def plain_score(self):
        history = {}
        xgboost.train(
            {"nthread": 1, **self.params},
            self.plain_matrix(TRAIN, for_training=True),
            ROUNDS,
            evals=[(self.plain_matrix(VALID, for_training=True), "valid")],
            obj=self.hooks.get("objective"),
            custom_metric=self.hooks.get("metric"),
            evals_result=history,
            verbose_eval=False,
        )
        return history["valid"][self.metric][-1]


CASES = {
    "regression": Case("value", "rmse", {}, features=tuple(NUMBERS)),
    "categories": Case("value", "rmse", {}),
    "weights": Case("value", "rmse", {}, columns={"weight": "weight"}),
    "base-margin": Case("value", "rmse", {}, columns={"base_margin": "offset"}),
    "binary": Case("yes", "logloss", {"objective": "binary:logistic"}, {}),
    "binary-text": Case("answer", "logloss", {"objective": "binary:logistic"}, {}),
    "multiclass-text": Case(
        "band", "mlogloss", {"objective": "multi:softprob", "num_class": 3}, {}
    ),
    "softmax": Case(
        "grade",
        "mlogloss",
        {"objective": "multi:softmax", "num_class": 5},
        {"objective": "multi:softmax"},
    ),
    "ranking": Case(
        "grade",
        "ndcg",
        {"objective": "rank:ndcg", "eval_metric": "ndcg"},
        {"eval_metric": "ndcg"},
        columns={"group": "query", "weight": "query_weight"},
    ),
    "custom": Case("value", "miss", {}, hooks={"objective": pseudo_huber, "metric": mean_miss}),
    "approx": Case("value", "rmse", {"tree_method": "approx"}),
    "linear": Case("value", "rmse", {"booster": "gblinear"}, features=tuple(NUMBERS)),
}
