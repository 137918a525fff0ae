"""Errors that the user can fix."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """An invalid argument, file or setting.

    The message names the cause and the fix. The command line prints it without a traceback.
    """


class DivergenceError(UsageError):
    """Training led to NaN or infinite values."""


def suggest_close_match(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the candidate most similar to `word`, or "" if none is similar."""
    matches = difflib.get_close_matches(word.lower(), list(candidates), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the type and the start of the message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
