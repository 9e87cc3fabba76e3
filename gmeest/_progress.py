"""A progress bar for long computations."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
_DEFAULT_DELAY_SECONDS = 2.0


def track_progress(
    items: Iterable[_Item],
    total: int | None,
    label: str,
    unit: str,
    progress: bool = True,
    delay: float | None = None,
) -> Iterator[_Item]:
    """Yield ``items``. If ``progress`` is true, show a bar once they have taken ``delay`` seconds."""
    start_time = time.perf_counter()
    bar = None
    delay = _DEFAULT_DELAY_SECONDS if delay is None else delay
    try:
        for completed_count, item in enumerate(items, start=1):
            if bar is not None:
                bar.update()
            elif progress and completed_count != total and time.perf_counter() - start_time > delay:
                from tqdm import tqdm

                bar = tqdm(total=total, initial=completed_count, desc=label, unit=unit, leave=False)
            yield item
    finally:
        if bar is not None:
            bar.close()
