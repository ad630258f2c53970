"""A progress bar for long work."""

from typing import Any


def progress(total: int | None, name: str, unit: str) -> Any:
    """It appears after a second, only on a terminal, and leaves nothing behind."""
    from tqdm import tqdm

    return tqdm(total=total, desc=name, unit=unit, delay=1, leave=False, disable=None)
