"""The places where what a trial adds may stay, so that nothing is fetched twice, and those that hold nobody's files."""

import os
import re
import sys
from collections.abc import Iterable, Mapping

# Not all of ~/.cache, since programs keep checkpoints there too.
_IN_CACHE_HOME = (
    *("clip", "fontconfig", "huggingface", "kagglehub", "matplotlib", "modelscope"),
    *("pip", "torch", "torch_extensions", "uv", "wandb", "whisper"),
)
_IN_HOME = (".nv", ".triton", ".keras/datasets", ".keras/models", "nltk_data", ".config/matplotlib")
BY_VARIABLE = {
    "HF_HOME": ("assets", "datasets", "hub", "modules", "xet"),  # people set this one to their whole workspace
    "TORCH_HOME": ("hub",),
    **dict.fromkeys(("HF_DATASETS_CACHE", "HF_HUB_CACHE", "HF_MODULES_CACHE", "PIP_CACHE_DIR"), ("",)),
    **dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"), ("",)),
}
SHARED_MEMORY = re.compile(r"/dev/shm/(torch_|sem\.|psm_|nccl-|cuda\.|__KMP_)[^/]*/?$")  # of torch, Python and OpenMP
_NOBODYS = re.compile(rf"^/(dev(?!/shm/)|proc|sys)/|^{SHARED_MEMORY.pattern}|/__pycache__/")
_BY_NAME = re.compile(r"/((site|dist)-packages|torchinductor_[^/]+|\.locks/(models|datasets|spaces)--[^/]+)/")
_HUB_REPOSITORY = re.compile(r".*/(models|datasets|spaces)--[^/]+/")  # in any folder that is given as `cache_dir`
_GENERATOR = "torch.distributed.nn.jit.instantiator"


def is_nobodys(path: str) -> bool:
    """Nothing there is kept or put back."""
    # torch 2.6 generates code into a temporary folder when it is imported, and removes that at exit.
    generated = getattr(sys.modules.get(_GENERATOR), "INSTANTIATED_TEMPLATE_DIR_PATH", None)
    return _NOBODYS.search(f"{path}/") is not None or (generated is not None and path.startswith(generated))


def folders(variables: Mapping[str, str] = os.environ) -> list[str]:
    home = os.path.expanduser("~")
    cache_home = variables.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    found = [os.path.join(cache_home, name) for name in _IN_CACHE_HOME]
    found += [os.path.join(home, name) for name in _IN_HOME]
    for variable, names in BY_VARIABLE.items():
        found += [os.path.join(variables[variable], name) for name in names if variables.get(variable)]
    # A variable that points at the project, or above it, must not leave the project unguarded.
    # tempfile.gettempdir would deadlock when the write being judged is its own.
    worked_in = [_as_folder(folder) for folder in (".", home, variables.get("TMPDIR") or "/tmp")]
    resolved = (_as_folder(os.path.expanduser(folder)) for folder in found)
    return [folder for folder in resolved if not any(place.startswith(folder) for place in worked_in)]


class Caches:
    def __init__(self, known: Iterable[str] | None = None) -> None:
        self._folders = tuple(folders() if known is None else known)

    def hold(self, path: str) -> bool:
        """`path` is absolute, with its links resolved."""
        if f"{path}/".startswith(self._folders) or _BY_NAME.search(f"{path}/") or is_nobodys(path):
            return True
        named = _HUB_REPOSITORY.match(f"{path}/")  # a run may be called so too
        return bool(named and any(os.path.isdir(named[0] + part) for part in ("blobs", "refs", ".no_exist")))


def _as_folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")
