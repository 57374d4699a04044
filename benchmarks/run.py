"""Time each feature beside its peer: `python benchmarks/run.py [AREA...] [--json] [--quick]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from benchmarks.report import main

    main()
