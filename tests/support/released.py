"""What earlier releases saved."""

from pathlib import Path

RELEASED = Path(__file__).parents[1] / "results" / "released"


def keeps(old, new):
    """Whether JSON that was written again still holds all that it held, but for its format's version."""
    if isinstance(old, dict):
        return all(key in new and keeps(value, new[key]) for key, value in old.items() if key != "version")
    return len(old) == len(new) and all(map(keeps, old, new)) if isinstance(old, list) else old == new
