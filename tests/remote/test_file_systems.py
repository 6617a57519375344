"""Any fsspec file system is diverted, however it sends its files."""

import pickle
import urllib.request

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from servers import serving
from trials import assert_healthy, run, values


@pytest.fixture
def server():
    with serving() as started:
        yield started


def register(address):
    """A file system that can only upload."""

    def send(method, path):
        urllib.request.urlopen(urllib.request.Request(f"{address}/{path}", b"x", method=method)).close()

    class Upload(fsspec.spec.AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            send("PUT", self.path)

    class Bucket(fsspec.AbstractFileSystem):
        protocol = "bucket"

        def _open(self, path, mode="rb", **options):
            return Upload(self, path, mode)

        def publish(self, path):
            send("POST", path)

    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return Bucket


def test_a_sharded_checkpoint_is_saved_and_loaded_without_an_upload(server):
    def job(rank):
        register(server[0])
        dcp.save({"weight": torch.ones(3)}, checkpoint_id="bucket://run/step-1")
        dist.barrier()
        dcp.load(state := {"weight": torch.zeros(3)}, checkpoint_id="bucket://run/step-1")
        return state["weight"].sum().item()

    assert_healthy(trial := run(job, files="undo"))
    assert (values(trial), server[1]) == ([3, 3], [])


def test_text_mappers_caches_and_unknown_methods_send_nothing(server, folder):
    def job():
        kind = register(server[0])
        fs = fsspec.filesystem("bucket")
        with fs.transaction, fs.open("run/notes.txt", "w") as file:
            file.write("é")
        with fsspec.open("simplecache::bucket://run/cached", "wb") as file:
            file.write(b"2")
        fsspec.get_mapper("bucket://run")["key"] = b"3"
        kind.current().publish("run")
        assert isinstance(fs, kind)
        assert pickle.loads(pickle.dumps(fsspec.filesystem("memory"))).protocol == "memory"
        return fs.read_text("run/notes.txt"), fs.cat("run/[ck]*"), fs.ls("run", detail=False)

    listed = ["run/cached", "run/key", "run/notes.txt"]
    assert values(run(job, nprocs=1, files="undo")) == [("é", {"run/cached": b"2", "run/key": b"3"}, listed)]
    assert server[1] == []


def test_http_is_read_for_real_and_not_written(server):
    def job():
        fs = fsspec.filesystem("http")
        fs.pipe(f"{server[0]}/ours", b"new")
        return fs.cat(f"{server[0]}/ours"), fs.open(f"{server[0]}/theirs").read()

    assert values(run(job, nprocs=1, files="undo")) == [(b"new", b"{}")]
    assert server[1] == []


def test_a_run_that_keeps_its_files_uploads(server):
    assert_healthy(run(lambda: register(server[0])().pipe("run/last.pt", b"x"), nprocs=1))
    assert server[1] == ["PUT /run/last.pt"]
