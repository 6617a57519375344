"""The errors for a wrong call to this package. A fault in the user's code is a finding instead."""

import difflib
from collections.abc import Iterable


class WrongCall(ValueError):
    """Its message names the cause and the way out, so magics and the command line show it alone."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_choice(what: str, word: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if not isinstance(word, str) or word not in known:
        raise WrongCall(f"Unknown {what} {word!r}.{suggestion(str(word), known)} Choose from: {', '.join(known)}.")
