"""The grammar of `sweep`."""

import argparse
from collections.abc import Callable


def add_sweep(parser: argparse.ArgumentParser, count: Callable[[str], int]) -> None:
    def counts(text: str) -> list[int]:
        return [count(each) for each in text.split(",")]

    def warmups(text: str) -> int:
        return 0 if text == "0" else count(text)

    def number(flag: str, purpose: str, usual: int, kind: Callable[[str], int] = count) -> None:
        add(flag, type=kind, metavar="N", help=f"{purpose} (default: {usual:,})")

    add = parser.add_argument
    add("data", nargs="*", metavar="DATA", help="your own rows (default: generated ones)")
    add("--label", metavar="COL", help="the column to predict in your own rows")
    add("--out", required=True, metavar="DIR", help="the folder or URL for samples and the plot")
    add(
        "--workers",
        type=counts,
        nargs="+",
        metavar="N",
        help="the numbers of GPU workers (default: 1, 2, 4 and so on, up to all)",
    )
    add("--estimator", choices=["xgboost", "forest"], help="what to fit (default: xgboost)")
    add("--grow", action="store_true", help="let the data grow with the workers")
    number("--repeats", "trials to record for each number of workers", 5)
    number("--warmups", "trials to run before those", 1, warmups)
    number("--trees", "boosting rounds, or the forest's trees", 100)
    number("--max-depth", "how deep each tree may grow", 8)
    number("--rows", "rows to generate; with --grow, for each worker", 100_000)
    number("--features", "features to generate", 20)
    add("--format", choices=["parquet", "csv"], help="of the files (default: generate parquet)")
    add("--storage", metavar="BLOCK", help="type-slug/name of an HDFS or credentials Block")
