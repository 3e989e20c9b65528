"""Labels, pytrees and methods as plain data. Decoding builds only the types that are listed here."""

import datetime
import decimal
import uuid
import zoneinfo
from dataclasses import fields
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from glmm_jax.engine.proposals import Gaussian, Mixture, StudentT
from glmm_jax.engine.rules import Importance, Laplace, Quadrature, key_words
from glmm_jax.fitting.auto import Auto

_METHODS: dict[str, Any] = {
    kind.__name__: kind for kind in (Auto, Laplace, Quadrature, Importance, StudentT, Gaussian, Mixture)
}
# By tag: the type, and the ways to text and back. A datetime is a date, so it is dealt with before these.
_AS_TEXT: dict[str, tuple[type, Any, Any]] = {
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


class NotData(TypeError):
    """A value that only code could rebuild."""


def encode_zone(zone: datetime.tzinfo) -> str | float:
    """Its name in the time zone database, or else its fixed offset in seconds."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is None:
        raise NotData(f"the time zone {zone!r}")
    return offset.total_seconds()


def decode_zone(zone: str | float) -> datetime.tzinfo:
    return zoneinfo.ZoneInfo(zone) if isinstance(zone, str) else datetime.timezone(datetime.timedelta(seconds=zone))


def encode_label(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        return {"numpy": np.asarray(label)}
    if isinstance(label, np.generic):
        label = label.item()
    if label is None or label is pd.NA or label is pd.NaT:
        return None
    if isinstance(label, bool | int | float | str):
        return label
    if isinstance(label, tuple):
        return {"tuple": list(map(encode_label, label))}
    if isinstance(label, datetime.datetime):
        zone = label.tzinfo and encode_zone(label.tzinfo)
        return {"timestamp" if isinstance(label, pd.Timestamp) else "datetime": [label.isoformat(), zone]}
    if isinstance(label, datetime.timedelta):
        return {"timedelta": pd.Timedelta(label).isoformat()}
    if isinstance(label, pd.Interval):
        return {"interval": [encode_label(label.left), encode_label(label.right), label.closed]}
    if isinstance(label, pd.Period):
        return {"period": [label.ordinal, label.freqstr]}
    for tag, (kind, to_text, _) in _AS_TEXT.items():
        if isinstance(label, kind):
            return {tag: to_text(label)}
    raise NotData(f"a {type(label).__name__}, {label!r}")


def decode_label(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    ((tag, content),) = record.items()
    if tag in ("datetime", "timestamp"):
        moment = (pd.Timestamp if tag == "timestamp" else datetime.datetime.fromisoformat)(content[0])
        return moment if content[1] is None else moment.astimezone(decode_zone(content[1]))
    others: dict[str, Any] = {
        "numpy": lambda: content[()],
        "tuple": lambda: tuple(map(decode_label, content)),
        "timedelta": lambda: pd.Timedelta(content),
        "interval": lambda: pd.Interval(*map(decode_label, content)),
        "period": lambda: pd.Period(ordinal=content[0], freq=content[1]),
    }
    return others[tag]() if tag in others else _AS_TEXT[tag][2](content)


def encode_labels(labels: np.ndarray) -> Any:
    return list(map(encode_label, labels.tolist())) if labels.dtype.kind in "OT" else labels


def decode_labels(record: Any) -> np.ndarray:
    return record if isinstance(record, np.ndarray) else np.fromiter(map(decode_label, record), object)


def encode_tree(tree: Any) -> Any:
    """Dicts, lists and tuples of arrays and plain values. Users' keys never become keys of the document."""
    if type(tree) is dict:
        return {"dict": [[encode_label(key), encode_tree(value)] for key, value in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: list(map(encode_tree, tree))}
    if tree is None or type(tree) in (bool, int, float, str):
        return tree
    if isinstance(tree, np.ndarray | np.generic | jax.Array) and str(tree.dtype).startswith(
        ("bool", "int", "uint", "fl")
    ):
        return np.asarray(tree)
    raise NotData(f"a {type(tree).__name__}")


def decode_tree(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    ((tag, items),) = record.items()
    if tag == "dict":
        return {decode_label(key): decode_tree(value) for key, value in items}
    return {"list": list, "tuple": tuple}[tag](map(decode_tree, items))


def encode_method(method: Any) -> dict[str, Any]:
    """The name of a public class, and its arguments."""
    if type(method) not in _METHODS.values():
        raise NotData(f"a {type(method).__name__}")
    record: dict[str, Any] = {"type": type(method).__name__}
    for name in (field.name for field in fields(method) if field.init):
        value = getattr(method, name)
        if name == "key" and value is not None:
            record[name] = [np.asarray(key_words(value)), str(jax.random.key_impl(value))]
        else:
            record[name] = encode_method(value) if name == "proposal" else encode_tree(value)
    return record


def decode_method(record: dict[str, Any]) -> Any:
    arguments = {name: value for name, value in record.items() if name != "type"}
    for name, value in arguments.items():
        if name == "key" and value is not None:
            arguments[name] = jax.random.wrap_key_data(value[0], impl=value[1])
        else:
            arguments[name] = decode_method(value) if name == "proposal" else decode_tree(value)
    return _METHODS[record["type"]](**arguments)
