"""Makes a target of a cell's body and the notebook variables that it uses."""

import types
from typing import Any

from ddp_notebook._code import cells, sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._payload.targets import FILLED_IN, Cell

MAGIC = "%%ddp_trial"


def cell_target(source: str, namespace: dict[str, Any], name: str = "", magic: str = MAGIC) -> Cell:
    """`source` is the cell without its first line, which is `magic`, if any. Its value is its last expression's."""
    name = name or f"In[{sources.cell_number() or 0}]"
    filename, head = f"<ddp_trial {name} {abs(hash(source)):x}>", "\n" * bool(magic)
    sources.adopt_cells({filename: (name, f"{magic}{head}{source}")})
    try:
        statements, expression = cells.compiled(head + source, filename)
        wanted, own = cells.names(source)
    except (RecursionError, MemoryError):  # the parser's word for the same
        raise WrongCall(
            "An expression in the cell is nested too deeply, as a sum of hundreds of terms is. Split it into several "
            "statements, or use sum()."
        ) from None
    except SyntaxError as error:
        hint = " Magics and shell escapes do not run in ranks." if (error.text or "").lstrip()[:1] in ("%", "!") else ""
        raise WrongCall(f"Line {error.lineno} of the cell is not Python: {error.msg}.{hint}") from None
    variables = {key: namespace[key] for key in sorted(wanted - set(FILLED_IN)) if key in namespace}
    return Cell(statements, expression, variables, _host(namespace), own)


def _host(namespace: dict[str, Any]) -> types.FunctionType:
    """A function over the notebook's globals. Its copy in a rank has the globals of the notebook's other functions."""
    return types.FunctionType((lambda: None).__code__.replace(co_name="<cell>"), namespace)
