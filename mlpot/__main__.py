"""`python -m mlpot` is the `mlpot` command."""

import sys

from mlpot.cli import main

if __name__ == "__main__":
    sys.exit(main())
