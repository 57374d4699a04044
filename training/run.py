"""Train MagicTime's adapters: `python training/run.py --data clips --out mine`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from training.cli import main

    main()
