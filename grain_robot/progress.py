"""The progress bar of every long job."""

import sys
from typing import Any


def progress_bar(label: str, total: int, unit: str = "episode", initial: int = 0) -> Any:
    from tqdm import tqdm

    # A log file gets a line now and then, not ten a second.
    return tqdm(desc=label, total=total, unit=unit, initial=initial, mininterval=0.1 if sys.stderr.isatty() else 5)
