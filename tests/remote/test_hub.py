"""A run that undoes pushes nothing to the Hub, and can load what it pushed."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from servers import serving
from trials import assert_healthy, run, values

pytestmark = pytest.mark.slow

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "notes/old.txt": b"earlier", "weights.bin": b"three weeks"}


def answer(method, path, body):
    """A Hub with one model, which it only lets be read."""
    path = path.partition("?")[0]
    if path == "/api/whoami-v2":
        return {"name": "us"}
    if re.fullmatch(r"/api/models/us/prod(/revision/\w+)?", path):
        return {"id": "us/prod", "sha": COMMIT}
    if path.startswith("/api/models/us/prod/tree/"):
        return [{"type": "file", "path": name, "size": len(data), "oid": "b" * 40} for name, data in FILES.items()]
    if match := re.fullmatch(r"/us/prod/resolve/\w+/(.*)", path):
        if data := FILES.get(match[1]):
            return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{data.hex()}"'}, data
        return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
    return 404, {"X-Error-Code": "RepoNotFound"}, b""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Its requests that were not reads, and the user's cache."""
    home = tmp_path_factory.mktemp("hub")
    with serving(answer) as (address, writes), pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "HF_ENDPOINT": address,
            "HF_HOME": home,
            "HF_TOKEN": "made-up",
            "HF_HUB_OFFLINE": 0,
        }.items():
            patch.setenv(name, str(value))
        yield writes, home


def test_commits_to_a_model_are_seen_by_every_rank_but_not_by_the_hub_or_the_users_cache(hub, folder):
    def job(rank):
        import huggingface_hub as hf

        assert hf.HfApi().endpoint == os.environ["HF_ENDPOINT"]
        before = Path(hf.hf_hub_download("us/prod", "weights.bin")).read_bytes()
        dist.barrier()
        if rank == 0:
            Path("out").mkdir()
            Path("out/weights.bin").write_bytes(b"smoke" * 2**19)
            hf.create_repo("us/prod", exist_ok=True)
            hf.upload_folder(repo_id="us/prod", folder_path="out", delete_patterns="notes/*")
            hf.HfFileSystem().pipe("us/prod/more/new.txt", b"new")
            hf.create_tag("us/prod", tag="v2")
            hf.update_repo_settings("us/prod", private=False)
            hf.batch_bucket_files("us/bucket", add=[(b"x", "x")])
            hf.delete_repo("us/other")
        dist.barrier()
        snapshot = Path(hf.snapshot_download("us/prod"))
        sizes = {str(path.relative_to(snapshot)): path.stat().st_size for path in snapshot.rglob("*.*")}
        return before, sizes, hf.HfFileSystem(skip_instance_cache=True).cat("us/prod/more/new.txt")

    assert_healthy(trial := run(job, files="undo"))
    sizes = {"config.json": 2, "more/new.txt": 3, "weights.bin": 5 * 2**19}
    assert values(trial) == [(b"three weeks", sizes, b"new")] * 2
    assert hub[0] == []
    assert [path.read_bytes() for path in hub[1].rglob("weights.bin")] == [b"three weeks"]


def test_a_model_is_pushed_to_a_new_repository_and_loaded_from_it(hub, folder):
    def job():
        import huggingface_hub as hf
        import transformers

        assert hf.HfApi().endpoint == os.environ["HF_ENDPOINT"]
        config = transformers.BertConfig(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
        )
        (model := transformers.BertModel(config)).push_to_hub("new")
        loaded = transformers.AutoModel.from_pretrained("us/new")
        return torch.equal(model.pooler.dense.weight, loaded.pooler.dense.weight)

    assert values(run(job, nprocs=1, files="undo", timeout=200)) == [True]
    assert hub[0] == []
    assert not list(hub[1].rglob("*us--new*"))
