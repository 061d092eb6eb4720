"""Runs the benchmarks one after another, each in a process of its own."""

import argparse
import subprocess
import sys

ALL = ["headline", "tasks", "growth", "external", "reading", "prediction", "stopping"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ALL)}, soak")
    codes = []
    for name in parser.parse_args().names or ALL:
        print(f"\n== {name} ==", flush=True)
        codes.append(subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]))
    return any(codes)


if __name__ == "__main__":
    sys.exit(main())
