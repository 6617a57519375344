"""The places whose files are never kept or put back: devices, installed packages, and downloaded models."""

import os
import re
import sys

# Not all of ~/.cache, since programs keep checkpoints there too.
_IN_CACHE_HOME = (
    *("clip", "fontconfig", "huggingface", "kagglehub", "matplotlib", "modelscope"),
    *("pip", "torch", "torch_extensions", "uv", "wandb", "whisper"),
)
_IN_HOME = (".nv", ".triton", ".keras/datasets", ".keras/models", "nltk_data", ".config/matplotlib")
_BY_VARIABLE = {
    "HF_HOME": ("assets", "datasets", "hub", "modules", "xet"),  # people set this one to their whole workspace
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(("HF_DATASETS_CACHE", "HF_HUB_CACHE", "HF_MODULES_CACHE", "PIP_CACHE_DIR"), ("",)),
    **dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"), ("",)),
}
# The last are how Hugging Face lays out any folder that it is given as `cache_dir`.
_BY_NAME = re.compile(
    r"^/(dev(?!/shm/)|proc|sys)/|/(__pycache__|(site|dist)-packages|torchinductor_[^/]+|\.locks|(models|datasets)--[^/]+)/"
)
_GENERATOR = "torch.distributed.nn.jit.instantiator"


class Caches:
    def __init__(self, *ours: str) -> None:
        home = os.path.expanduser("~")
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        folders = [os.path.join(cache_home, name) for name in _IN_CACHE_HOME]
        folders += [os.path.join(home, name) for name in _IN_HOME]
        for variable, names in _BY_VARIABLE.items():
            folders += [os.path.join(os.environ[variable], name) for name in names if os.environ.get(variable)]
        # torch 2.6 generates code into a temporary folder when it is imported, and removes that at exit.
        generated = getattr(sys.modules.get(_GENERATOR), "INSTANTIATED_TEMPLATE_DIR_PATH", "")
        folders += [generated] if generated else []
        # A variable that points at the project, or above it, must not leave the project unguarded.
        # tempfile.gettempdir would deadlock when the write being judged is its own.
        worked_in = [_as_folder(folder) for folder in (".", home, os.environ.get("TMPDIR") or "/tmp")]
        resolved = (_as_folder(os.path.expanduser(folder)) for folder in folders)
        self._folders = tuple(f for f in resolved if not any(place.startswith(f) for place in worked_in))
        self._folders += tuple(map(_as_folder, ours))

    def hold(self, path: str) -> bool:
        """`path` is absolute, with its links resolved."""
        return f"{path}/".startswith(self._folders) or _BY_NAME.search(f"{path}/") is not None


def _as_folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")
