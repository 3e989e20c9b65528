"""Looking things up by the name that a user typed."""

import difflib
from collections.abc import Mapping


def look_up[T](kind: str, name: str, table: Mapping[str, T], aliases: Mapping[str, str]) -> T:
    """The entry for `name`, in any letter case and with spaces, dots or hyphens for underscores."""
    if not isinstance(name, str):
        raise TypeError(f"{kind} must be a name such as {next(iter(table))!r}, not {name!r}.")
    key = name.strip().lower().translate(str.maketrans(" .-", "___"))
    key = aliases.get(key, key)
    if key in table:
        return table[key]
    close = difflib.get_close_matches(key, [*table, *aliases], n=1)
    hint = f" Did you mean {aliases.get(close[0], close[0])!r}?" if close else ""
    raise ValueError(f"Unknown {kind} {name!r}.{hint} The choices are {', '.join(table)}.")
