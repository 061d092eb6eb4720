"""What a training takes over from the model that it continues. No I/O."""

from dataclasses import replace

from prefect_hetero.data.columns import listed
from prefect_hetero.errors import HeteroError
from prefect_hetero.models import categories
from prefect_hetero.models.metadata import ModelMetadata


def continued(model: ModelMetadata, data: ModelMetadata) -> ModelMetadata:
    """Return the encoding for more rounds: the model's, with new categories after its own.

    >>> old, new = (ModelMetadata(["c"], categories={"c": list(text)}) for text in ("bd", "ab"))
    >>> continued(old, new).categories
    {'c': ['b', 'd', 'a']}
    """
    features = model.features
    if model.by_position and len(features) == len(data.features):
        features = data.features
    if added := [name for name in data.features if name not in features]:
        raise HeteroError(
            f"A model goes on with the features that it has, {listed(features)}, but the matrix "
            f"also has {listed(added)}. Give `features=model.features` to `make_dmatrix`."
        )
    if len(model.base_margin) != len(data.base_margin) and model.base_margin:
        raise HeteroError(
            f"The model was trained from the base margin {listed(model.base_margin)}, so more "
            "rounds need it too. Give `base_margin` to `make_dmatrix`."
        )
    coded = {
        name: levels + categories.absent(data.categories.get(name, []), levels)
        for name, levels in model.categories.items()
    }
    return replace(data, features=features, categories=coded, classes=model.classes)
