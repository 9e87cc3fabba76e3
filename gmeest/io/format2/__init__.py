"""Migrations from format 2 to format 3.

A kind whose keys changed has a module ``<kind>.py`` with ``migrate_state``. A state that contains the states
of other kinds, as a path contains its fits, passes each of them through `migrate_state` in its own module.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def migrate_state(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """Convert a format 2 ``state`` to format 3. It is returned unchanged if ``kind`` has no module."""
    module_name = f"{__name__}.{kind}"
    if find_spec(module_name) is None:
        return state
    return import_module(module_name).migrate_state(state)
