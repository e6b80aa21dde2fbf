"""The one exception that users see, and phrases for its messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class CubemapError(Exception):
    """A fault that the user can mend. Its message gives the value, the cause and the fix."""


def suggestion(given: object, known: Iterable[object]) -> str:
    """A sentence that offers the known name nearest to `given`, or else all of them."""
    names = {str(name).casefold(): str(name) for name in known}
    if nearest := get_close_matches(str(given).casefold(), names, n=1):
        return f"Did you mean '{names[nearest[0]]}'?"
    return f"Choose from: {', '.join(names.values())}."


def some(names: Sequence[str], shown: int = 3) -> str:
    """The first few of `names`, and the number of the others."""
    others = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + others
