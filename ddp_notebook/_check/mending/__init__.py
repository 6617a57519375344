"""Works out a cell that mends a checked object, and proves it in the check's child.

remedies/ proposes patches for each culprit, and `cell` writes them out. `proof` runs the cell, has `harm` compare the
live object with what it was, and sends it again. `search` goes round until nothing more can be mended.
"""

from ddp_notebook._check.mending.search import mend

__all__ = ["mend"]
