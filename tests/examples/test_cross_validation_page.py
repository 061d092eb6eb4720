"""The example on the page about `cross_validate`."""

from tests.examples.pages import in_a_flow, runs
from tests.examples.trips import PAID, write_trips


@runs("cross-validation", 1)
def test_fares_are_scored_in_five_folds(example, cluster):
    write_trips(example.folder / "trips", PAID)
    scores = in_a_flow(cluster.runner(), lambda: example.run()["scores"])
    assert scores.shape == (5, 2)
    assert 0.45 < scores.mean()["rmse"] < 0.65
