"""The loader module of a logged model. A copy of this file is stored with each model.

The package's source is stored beside it, so that a model can be served where prefect-hetero is not
installed. It comes last on the path, and so never hides a release that is installed.
"""

import sys
from pathlib import Path
from typing import Any


def _load_pyfunc(folder: str) -> Any:
    if "prefect_hetero" not in sys.modules:
        sys.path.append(str(Path(__file__).with_name("prefect_hetero.zip")))
    from prefect_hetero.models.pyfunc import PyfuncModel

    return PyfuncModel(folder)
