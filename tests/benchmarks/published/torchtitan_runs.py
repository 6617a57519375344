"""torchtitan's own trainer on Llama 3 8B, with the settings of its llama3_8b.toml, and made-up text.

It needs torchtitan 0.1.0, 0.2.0 or 0.2.2, and shows the rows that were published nearest to that release.
"""

import base64
import importlib.metadata
import itertools
import json
import os
import tempfile
from pathlib import Path

import tokenizers
from table import Figure, show

ORDINARY_TOKENS = 128000
USUAL = (
    "--model.name llama3 --model.flavor 8B --training.seq_len 8192 --training.local_batch_size 1 "
    "--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option op "
    "--training.steps 4 --training.dataset c4_test --training.dataset_path corpus"
)
FLEXIBLE = "--model.flavor 8B_flex --activation_checkpoint.mode full --parallelism.context_parallel_degree 2"
ROWS = {
    "0.1.0": [
        ("FSDP on 8, batch of 1", 49.66, 8, ""),
        ("FSDP on 8, batch of 2", 82.4, 8, "--training.local_batch_size 2"),
        ("FSDP on 128, batch of 2", 67.0, 128, "--training.local_batch_size 2"),
    ],
    "0.2.0": [
        ("FSDP on 8", 47.82, 8, ""),
        ("FSDP on 64", 31.41, 64, ""),
        ("FSDP on 4, tensor parallel on 2", 35.33, 8, "--parallelism.tensor_parallel_degree 2"),
    ],
    "0.2.2": [("FSDP on 2, context parallel on 2", 44.84, 4, FLEXIBLE)],
}


def write_inputs():
    """0.1.0 takes the size of the vocabulary from its tokenizer."""
    Path("corpus").mkdir()
    Path("corpus/train.json").write_text(f"{json.dumps({'text': 'a b ' * 500})}\n" * 2000)
    pieces = (bytes(piece) for length in (1, 2, 3) for piece in itertools.product(range(256), repeat=length))
    lines = (
        f"{base64.b64encode(piece).decode()} {n}\n" for n, piece in enumerate(itertools.islice(pieces, ORDINARY_TOKENS))
    )
    Path("tokenizer.model").write_text("".join(lines))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "<s>": 2, "</s>": 3}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))


if __name__ == "__main__":
    version = importlib.metadata.version("torchtitan")
    tokenizer = "--model.tokenizer_path tokenizer.model" if version == "0.1.0" else "--model.hf_assets_path ."
    figures = [
        Figure(
            title,
            size,
            "GiB",
            "reserved",
            ranks,
            {},
            ("torchtitan.train", *f"{USUAL} {tokenizer} {flags}".split()),
        )
        for title, size, ranks, flags in ROWS[version]
    ]
    # Its run_train.sh asks for this. From August 2025 it did so under a name that torch ignored until 2.10.
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{version == '0.1.0'}"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_HOME"] = str(Path(folder, "cache"))
        write_inputs()
        show("-m", figures, "H200")  # theirs were H100s with 95 GiB, which never ran short
