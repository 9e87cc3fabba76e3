"""Migrations from format 1 to format 2. Each kind has a module ``<kind>.py`` with ``migrate_state``."""

from importlib import import_module
from typing import Any


def migrate_state(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """Convert a format 1 ``state`` to format 2."""
    return import_module(f"{__name__}.{kind}").migrate_state(state)
