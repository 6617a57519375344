"""A rank puts this folder on PYTHONPATH, so that the Pythons that it starts divert their remote writes too.

Any Python may run it, also an old one, or one of another environment.
"""

import contextlib
import importlib
import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _HERE]
_ours = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # the one that this file hides
except ImportError:
    sys.modules[__name__] = _ours

# Without the package its writes go out, and the result names the hosts.
with contextlib.suppress(ImportError, SyntaxError):
    importlib.import_module("ddp_notebook._remote").guard_as_inherited()
