"""Runs the benchmarks one after another, each in a process of its own."""

import argparse
import os
import subprocess
import sys

from benchmarks.measuring import why_unmeasured

ALL = [
    "headline",
    "second_training",
    "tuning",
    "folds",
    "tuning_memory",
    "tasks",
    "tagged",
    "growth",
    "external",
    "reading",
    "large_reads",
    "prediction",
    "scoring",
    "stopping",
]
# The benchmarks that have GPU variants, at a size that only checks that they run.
SMALL = {
    "headline": "--rows 40000 --files 8 --rounds 5 --repeats 1",
    "second_training": "--rows 40000 --files 8 --rounds 5 --repeats 1",
    "tuning": "--rows 40000 --files 8 --rounds 3 --trials 3",
    "folds": "--rows 40000 --files 8 --rounds 5 --repeats 1",
    "tuning_memory": "--rows 10000 --files 2 --rounds 2 --trials 10",
    "external": "--rows 20000 --rounds 3",
    "prediction": "--rows 20000 --partitions 4 --rounds 5 --repeats 1 --pool gpu",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ALL)}, soak")
    parser.add_argument("--small", action="store_true", help=f"only try {', '.join(SMALL)}")
    given, codes = parser.parse_args(), []
    given.small |= bool(why_unmeasured())
    if given.small and (others := [name for name in given.names if name not in SMALL]):
        parser.error(f"only {', '.join(SMALL)} run small or on simulated GPUs, not {others[0]}")
    environment = os.environ | ({"BENCHMARKS_SMALL": "1"} if given.small else {})
    for name in given.names or (SMALL if given.small else ALL):
        print(f"\n== {name} ==", flush=True)
        options = SMALL[name].split() if given.small else []
        command = [sys.executable, "-m", f"benchmarks.{name}", *options]
        codes.append(subprocess.call(command, env=environment))
    return any(codes)


if __name__ == "__main__":
    sys.exit(main())
