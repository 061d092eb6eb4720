import sys

from prefect_hetero.cli import main

if __name__ == "__main__":
    sys.exit(main())
