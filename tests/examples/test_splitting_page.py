"""The example on the page about `split_data`."""

import pandas as pd

from tests.examples.pages import in_a_flow, runs
from tests.examples.trips import TRIPS, write_trips


@runs("splitting", 1)
def test_trips_are_split_by_time_and_by_class(example, cluster):
    trips = TRIPS.assign(
        pickup_time=pd.date_range("2026-03-01", periods=len(TRIPS), freq="min", tz="UTC"),
        payment_type=["cash" if n % 12 else "voucher" for n in TRIPS.trip_id],
    )
    write_trips(example.folder / "trips", trips)

    def body():
        outcome = example.run()
        return [outcome[name].compute() for name in ("earlier", "latest", "train", "test")]

    earlier, latest, train, test = in_a_flow(cluster.runner(), body)
    assert sorted(earlier.trip_id) == list(range(960))
    assert sorted(latest.trip_id) == list(range(960, 1200))
    assert dict(train.payment_type.value_counts()) == {"cash": 880, "voucher": 80}
    assert dict(test.payment_type.value_counts()) == {"cash": 220, "voucher": 20}
