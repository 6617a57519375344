"""A rank puts this folder on PYTHONPATH, so that the Pythons that it starts divert their remote writes too.

Any Python may run it, also an old one, or one of another environment.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys

_CLIENTS = {"botocore", "comet_ml", "fsspec", "huggingface_hub", "mlflow", "trackio", "wandb"}
_HERE = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _HERE]
_ours = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # the one that this file hides
except ImportError:
    sys.modules[__name__] = _ours


class _GuardOnFirstClient:
    """Importing the package takes ten times as long as starting Python, so it waits until it is needed."""

    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        if name not in _CLIENTS or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        with contextlib.suppress(ImportError, SyntaxError):  # then its writes go out, and the result names the hosts
            importlib.import_module("ddp_notebook._remote").guard_as_inherited()
        return importlib.util.find_spec(name)  # again, now through the hooks that the guards have added


sys.meta_path.insert(0, _GuardOnFirstClient())
if _CLIENTS & sys.modules.keys():
    sys.meta_path[0].find_spec(min(_CLIENTS & sys.modules.keys()), None)
