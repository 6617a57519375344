"""Plain torch that makes a silent fault raise. Reproductions carry copies of it, so it names nothing else of ours.

An assertion is named after its kind of finding. It starts to watch when it is called, and returns a check for the end.
"""

from ddp_notebook._reproduce.assertions import common, data, exchanges, runs, weights

MODULES = (common, data, exchanges, runs, weights)


def name_for(kind: str) -> str:
    """Empty for a kind that shows by itself."""
    name = kind.replace("-", "_")
    return name if any(name in vars(module) for module in (data, exchanges, weights)) else ""
