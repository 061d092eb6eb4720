"""The columns of the HIGGS data set, whose files have no header."""

import dask.dataframe as dd
from prefect import task
from prefect.cache_policies import NO_CACHE

LABEL = "signal"
FEATURES = [
    *("lepton_pt", "lepton_eta", "lepton_phi", "missing_energy", "missing_energy_phi"),
    *(f"jet_{n}_{what}" for n in range(1, 5) for what in ("pt", "eta", "phi", "b_tag")),
    *("m_jj", "m_jjj", "m_lv", "m_jlv", "m_bb", "m_wbb", "m_wwbb"),
]


@task(tags=["cpu"], cache_policy=NO_CACHE)
def name_columns(events: dd.DataFrame) -> dd.DataFrame:
    """Name the columns by their positions, unless they have these names already."""
    names = [LABEL, *FEATURES]
    if set(names) <= set(events.columns):
        return events[names]
    if len(events.columns) != len(names):
        raise ValueError(
            f"A HIGGS shard has the label and then {len(FEATURES)} features, but these have "
            f"{len(events.columns)} columns. Check the path."
        )
    return events.rename(columns=dict(zip(events.columns, names, strict=True)))
