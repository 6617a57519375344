"""What a reproduction would take out of installed packages' sources, which hold no real secret."""

import importlib.util
import random
import re
from pathlib import Path

from ddp_notebook._reproduce.scrubbing import Scrubber

PACKAGES = [
    "transformers",
    "lightning",
    "accelerate",
    "torch",
    "wandb",
    "mlflow",
    "huggingface_hub",
    "jupyter_server",
    "tensorboard",
]
MODEL = re.compile(r'(?:from_pretrained\(\s*"|huggingface.co/|checkpoint="|model="|model_id = ")([\w.-]+/[\w.-]+)')


def sources(package):
    return sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"))


def redacted(code):
    scrubber = Scrubber()
    scrubber.learn([code])
    scrubber.scrub_code(code)
    return [kind for placeholder, kind in scrubber.replaced() if "SECRET" in placeholder]


files = lines = values = touched = 0
for package in PACKAGES:
    for file in random.Random(11).sample([f for f in sources(package) if 1500 < f.stat().st_size < 40_000], 40):
        found = redacted(text := file.read_text(encoding="utf-8"))
        files, lines, values, touched = files + 1, lines + text.count("\n"), values + len(found), touched + bool(found)
        if found:
            print(package, file.name, found)
print(f"{values} values in {touched} of {files} files, of {lines:,} lines")
models = {name for file in sources("transformers") for name in MODEL.findall(file.read_text(encoding="utf-8"))}
print([name for name in sorted(models) if redacted(f"load({name!r})")], f"of {len(models)} models' names")
