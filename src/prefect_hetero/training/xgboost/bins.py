"""A matrix's bin edges: how they are taken from XGBoost, stored, and given back to it. No I/O."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xgboost
from numpy.typing import NDArray

# XGBoost puts the outer edges at twice the smallest and largest value, or at 0, plus this margin.
_MARGIN = np.float32(1e-5)
_FAR = np.finfo("float32").max / 4


@dataclass(frozen=True)
class BinEdges:
    """The edges of each feature's bins, as `DMatrix.get_quantile_cut` gives them.

    XGBoost's quantile sketch is approximate, so other workers or another row order give other
    edges. The trees of a resumed training would then no longer split on the edges of its bins.
    """

    features: list[NDArray[np.float32]]

    @classmethod
    def of(cls, matrix: xgboost.DMatrix) -> Self:
        bounds, values = matrix.get_quantile_cut()
        return cls(np.split(np.array(values, "float32"), bounds[1:-1].astype("int64")))

    def to_text(self) -> str:
        """Return each feature's edges as little-endian float32 in base64, with spaces between."""
        return b" ".join(
            base64.b64encode(e.astype("<f4").tobytes()) for e in self.features
        ).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls([np.frombuffer(base64.b64decode(each), "<f4") for each in text.split(" ")])

    def reference(self, max_bin: int, feature_types: list[str] | None) -> xgboost.QuantileDMatrix:
        """Return a small matrix with these edges. XGBoost takes edges only from such a `ref`."""
        types = feature_types or ["float"] * len(self.features)
        rows = np.full((max_bin + 1, len(self.features)), np.nan, "float32")
        for column, edges, kind in zip(rows.T, self.features, types, strict=True):
            # The bins of a categorical feature are all the codes up to the highest.
            values = edges[-1:] if kind == "c" else _values_with(edges)
            column[: len(values)] = values
        return xgboost.QuantileDMatrix(
            rows, max_bin=max_bin, feature_types=feature_types, enable_categorical=True, nthread=1
        )


def _values_with(edges: NDArray[np.float32]) -> list[Any]:
    """Return the values for which XGBoost finds these edges: the inner ones, and the extremes.

    The outer edges matter too, as a split that separates the missing values is made at them.
    """
    first, last = np.clip(edges[[0, -1]], -_FAR, _FAR)
    smallest, largest, inner = (first + _MARGIN) / 2, (last - _MARGIN) / 2, list(edges[1:-1])
    if not inner:
        # From XGBoost 3.4, the first edge is minus infinity whatever the values are.
        return [largest if largest > 0 or np.isinf(edges[0]) else smallest]
    values = [min(smallest, np.nextafter(inner[0], np.float32(-np.inf))), *inner]
    # The last edge is above the last inner one, unless a larger value had no room for its own.
    own = inner[-1] + (abs(inner[-1]) + _MARGIN)
    return values if last <= max(own, _MARGIN) * np.float32(1 + 1e-6) else [*values, largest]
