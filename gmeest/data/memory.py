"""A limit on the size of arrays, relative to the available memory."""

import os
from functools import cache
from pathlib import Path

from gmeest.errors import GMEError

_MAX_MEMORY_FRACTION = 0.4  # a fit's peak memory is 2.5 times that of its design matrix


@cache
def get_memory_limit() -> float:
    """Return the bytes that the process may use. Infinite on Windows, where an oversized allocation fails."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    byte_count = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    import resource

    if (address_space_limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        byte_count = min(byte_count, address_space_limit)
    cgroup_path = Path("/sys/fs/cgroup/memory.max")
    cgroup_limit = cgroup_path.read_text().strip() if os.access(cgroup_path, os.R_OK) else ""
    return min(byte_count, int(cgroup_limit)) if cgroup_limit.isdigit() else byte_count


def validate_memory_use(description: str, row_count: int, column_count: int, advice: str) -> None:
    """Raise if a float64 matrix of this shape would exceed the limit. The error ends with ``advice``."""
    byte_count = 8 * row_count * column_count
    max_byte_count = _MAX_MEMORY_FRACTION * get_memory_limit()
    if byte_count > max_byte_count:
        raise GMEError(
            f"{description} would have {row_count:,} rows and {column_count:,} columns and take "
            f"{byte_count / 1e9:,.1f} GB. The limit is {max_byte_count / 1e9:,.1f} GB, "
            f"{_MAX_MEMORY_FRACTION:.0%} of this machine's memory. {advice}"
        )
