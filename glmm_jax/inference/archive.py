"""The container of a saved fit: a ZIP of one JSON document, NumPy arrays and a checksum. See docs/saving.md."""

import hashlib
import io
import json
import math
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

FORMAT, VERSION = "glmm_jax fit", 1
DOCUMENT, CHECKSUM = "fit.json", "sha256"


class LoadError(ValueError):
    """A file is not an intact fit that this release can read, or what was passed with it does not match."""


def _array_name(number: int) -> str:
    return f"arrays/{number}.npy"


def _checksum(members: dict[str, bytes]) -> bytes:
    lines = "".join(f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in sorted(members))
    return lines.encode()


def write(path: str | os.PathLike[str], document: dict[str, Any]) -> None:
    """`document` holds dicts, lists, text, numbers and arrays. Whatever happens, `path` is the old file or the new."""
    members: dict[str, bytes] = {}

    def plain(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return list(map(plain, node))
        if isinstance(node, np.ndarray):
            buffer = io.BytesIO()
            np.save(buffer, node, allow_pickle=False)
            members[_array_name(len(members))] = buffer.getvalue()
            return {"$array": len(members) - 1}
        node = node.item() if isinstance(node, np.generic) else node
        return {"$float": repr(node)} if isinstance(node, float) and not math.isfinite(node) else node

    members[DOCUMENT] = json.dumps(plain({"format": FORMAT, "version": VERSION, **document}), indent=1).encode()
    write_members(path, members)


def write_members(path: str | os.PathLike[str], members: dict[str, bytes]) -> None:
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save to {str(path)!r}: it is a directory or a device.")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():  # a file that its owner made private stays so
                shutil.copymode(target, temporary)
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in sorted({**members, CHECKSUM: _checksum(members)}.items(), reverse=True):
                    archive.writestr(zipfile.ZipInfo(name), content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def read_members(path: str | os.PathLike[str]) -> dict[str, bytes]:
    content = Path(path).expanduser().read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            # Stored members that do not overlap cannot expand to more than the file's own size.
            if any(entry.compress_type for entry in entries) or sum(e.file_size for e in entries) > len(content):
                raise zipfile.BadZipFile("it has been repacked")
            return {entry.filename: archive.read(entry) for entry in entries}
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise LoadError(f"{str(path)!r} is truncated or damaged, or is not a saved fit: {error}.") from None


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    members, name = read_members(path), repr(str(path))
    try:
        head = json.loads(members[DOCUMENT])
    except KeyError, ValueError, RecursionError:
        head = None
    if not (isinstance(head, dict) and head.get("format") == FORMAT and type(head.get("version")) is int):
        raise LoadError(f"{name} is not a saved fit, or has been edited.")
    if head["version"] > VERSION:
        raise LoadError(
            f"{name} is in version {head['version']} of the format, and is newer than this release, which reads up to "
            f"version {VERSION}. Upgrade glmm_jax."
        )
    if members.pop(CHECKSUM, None) != _checksum(members) or head["version"] < 1:
        raise LoadError(f"{name} has been edited or damaged since it was saved: its checksum does not match.")

    def restore(node: dict[str, Any]) -> Any:
        if "$array" in node:
            return np.lib.format.read_array(io.BytesIO(members[_array_name(node["$array"])]), allow_pickle=False)
        return float(node["$float"]) if "$float" in node else node

    try:
        return dict(json.loads(members[DOCUMENT], object_hook=restore))
    except Exception as error:  # NumPy's header parser raises many kinds
        raise LoadError(f"{name} holds an array that is not plain data: {error}") from None
