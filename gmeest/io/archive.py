"""The saved form of results: a versioned dict of plain values, in a zip file of JSON and NumPy arrays."""

import io
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any, ClassVar, TypeAlias

import numpy as np

from gmeest import __version__
from gmeest.errors import GMEError
from gmeest.io import format1, format2
from gmeest.io.designs import (
    validate_no_stored_rows,
)
from gmeest.io.encoding import Encoder, decode

__all__ = ["VERSION", "File", "Saveable", "read", "write"]

VERSION = 3
File: TypeAlias = str | os.PathLike[str] | IO[bytes]
_MANIFEST_NAME = "gmeest.json"
_PACKED_NAME = "packed.bin"


class Saveable:
    """Adds ``save`` and ``load`` to a class whose ``saved_kind`` names its module in `gmeest.io.states`."""

    saved_kind: ClassVar[str]

    def to_state(self) -> dict[str, Any]:
        """Return nested dicts, lists and tuples of strings, numbers, bytes, None, arrays and indexes."""
        return _import_state_module(self.saved_kind).encode_state(self)

    @classmethod
    def from_state(cls, state: dict[str, Any], version: int = 2) -> Any:
        """Rebuild the object from a ``state`` in format ``version``. Pickles of format 2 pass none."""
        return _import_state_module(cls.saved_kind).decode_state(
            _upgrade_state(cls.saved_kind, state, version)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self.to_state(), VERSION)

    def _encode_state_without_data(self) -> dict[str, Any]:
        """Return the state of a copy after ``remove_data``, if the class has that method."""
        if not hasattr(self, "remove_data"):
            return self.to_state()
        results_copy = self.from_state(self.to_state(), VERSION)
        results_copy.remove_data()
        return results_copy.to_state()

    def save(self, path: File, remove_data: bool = False) -> None:
        """Write a file that `gmeest.load` opens. A failed save leaves an earlier file as it was.

        Parameters
        ----------
        path : str, path or binary file
        remove_data : bool
            Leave the rows of the data out of the file. The object itself keeps them.
        """
        state = self._encode_state_without_data() if remove_data else self.to_state()
        if remove_data:
            validate_no_stored_rows(state)
        write(path, self.saved_kind, state)

    @classmethod
    def load(cls, path: File) -> Any:
        """Open a file written by `save`. It may hold code, so open only files that you trust.

        Parameters
        ----------
        path : str, path or binary file

        Returns
        -------
        The object that was saved.
        """
        kind, state = read(path)
        if kind != cls.saved_kind:
            raise GMEError(
                f"{_describe_path(path)} holds a saved {kind!r}, not a {cls.saved_kind!r}. Use gmeest.load."
            )
        return cls.from_state(state, VERSION)


def _import_state_module(kind: str) -> ModuleType:
    return import_module(f"gmeest.io.states.{kind}")


def write(path: File, kind: str, state: Mapping[str, Any]) -> None:
    """Write ``state`` to ``path``. A regular file is replaced atomically; a FIFO or device is written to."""
    encoder = Encoder()
    try:
        encoded_state = encoder.encode(state)
    except TypeError as error:
        raise GMEError(f"Cannot save this {kind}: {error}.") from error
    manifest = json.dumps({"version": VERSION, "kind": kind, "gmeest": __version__, "state": encoded_state})
    if not isinstance(path, str | os.PathLike):
        _validate_binary_stream(path)
        path.write(_serialize_archive(manifest, encoder))
        return
    target = Path(path).expanduser()
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(_serialize_archive(manifest, encoder))
        else:
            _replace_file(target.resolve(), manifest, encoder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _replace_file(target: Path, manifest: str, encoder: Encoder) -> None:
    temporary_path = target.with_name(f".gmeest-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary_path, "xb") as stream:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            _write_archive(stream, manifest, encoder)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _serialize_archive(manifest: str, encoder: Encoder) -> bytes:
    """Build the archive in memory, for outputs that cannot seek back to complete a member's header."""
    buffer = io.BytesIO()
    _write_archive(buffer, manifest, encoder)
    return buffer.getvalue()


def _write_archive(stream: IO[bytes], manifest: str, encoder: Encoder) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_MANIFEST_NAME, manifest)
        archive.writestr(_PACKED_NAME, encoder.packed_bytes)
        for index, array in enumerate(encoder.arrays):
            with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: File) -> tuple[str, dict[str, Any]]:
    """Return the kind and the state in ``path``, migrated to the current format."""
    if not isinstance(path, str | os.PathLike):
        _validate_binary_stream(path)
        if path.seekable() and path.tell():
            path.seek(0)
        return _read_archive(io.BytesIO(path.read()), _describe_path(path))
    with open(Path(path).expanduser(), "rb") as stream:
        return _read_archive(stream, _describe_path(path))


def _read_archive(stream: IO[bytes], path_description: str) -> tuple[str, dict[str, Any]]:
    try:
        with zipfile.ZipFile(stream) as archive:
            manifest = json.loads(archive.read(_MANIFEST_NAME))
            if manifest["version"] > VERSION:
                raise GMEError(
                    f"{path_description} was saved by gmeest {manifest.get('gmeest')} in format "
                    f"{manifest['version']}, which is newer than this version's {VERSION}. "
                    "Upgrade gmeest to open it."
                )
            state = decode(
                manifest["state"],
                lambda index: np.lib.format.read_array(archive.open(f"{index}.npy")),
                archive.read(_PACKED_NAME) if _PACKED_NAME in archive.namelist() else b"",
            )
            kind = manifest["kind"]
            return kind, _upgrade_state(kind, state, manifest["version"])
    except (GMEError, MemoryError):
        raise
    except Exception as error:
        raise GMEError(
            f"{path_description} is truncated, damaged, or not a file saved by gmeest ({error})."
        ) from error


def _upgrade_state(kind: str, state: dict[str, Any], version: int) -> dict[str, Any]:
    if version == 1:
        state = format1.migrate_state(kind, state)
    return format2.migrate_state(kind, state) if version <= 2 else state


def _validate_binary_stream(stream: Any) -> None:
    if isinstance(stream, io.TextIOBase) or not (hasattr(stream, "read") or hasattr(stream, "write")):
        raise GMEError(
            f"path must be a path, or a file opened in binary mode, not a {type(stream).__name__}."
        )


def _describe_path(path: File) -> str:
    return repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "The file"
