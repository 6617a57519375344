"""What a result says of remote places, and when a whole run begins to divert."""

import http.client
import shutil
import subprocess
import urllib.request
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from servers import serving
from torch.utils.data import DataLoader
from trials import assert_healthy, run, train

import ddp_notebook as dn

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    """It has one file, `best.pt`."""
    with serving(lambda method, path, _: {} if method == "PUT" or path == "/best.pt" else (404, {}, b"")) as started:
        yield started


def upload(url):
    fsspec.filesystem("http").pipe(url, b"smoke")


def notes_on(trial, address):
    return [note for note in trial.notes if address.rpartition(":")[2] in note]


def test_a_diverted_write_is_named_and_neither_its_host_nor_the_group_is_a_stranger(server):
    def job():
        fsspec.open(f"{server[0]}/best.pt").open().read()
        upload(f"{server[0]}/last.pt?signature=made-up")
        with serving() as (own, _):
            urllib.request.urlopen(own).close()
        train()

    assert_healthy(trial := run(job, steps=2))
    assert [note for note in trial.notes if "127.0.0.1" in note] == [
        f"These remote writes were not sent: {server[0]}/last.pt."
    ]


def test_a_host_that_no_guard_understands_is_named_if_the_run_undoes(server):
    port = int(server[0].rpartition(":")[2])

    def job():
        http.client.HTTPConnection("localhost", port).request("PUT", "/done")

    (note,) = notes_on(run(job, nprocs=1, files="undo"), server[0])
    assert f"connected to localhost:{port} in a way that no guard understands" in note
    assert not notes_on(run(job, nprocs=1, files="keep"), server[0])


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_program_is_noticed_even_on_a_host_that_a_guard_has_read_from(server):
    def job():
        fsspec.filesystem("http").cat(f"{server[0]}/best.pt")
        subprocess.run(["curl", "-s", "--noproxy", "*", "-X", "PUT", f"{server[0]}/best.pt"], check=True)

    (note,) = notes_on(run(job, nprocs=1, files="undo"), server[0])
    assert "no guard understands" in note


class Uploading(lightning.LightningModule):
    def __init__(self, address, names):
        super().__init__()
        self.layer, self.address, self.names = torch.nn.Linear(1, 1), address, names

    def training_step(self, batch):
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        for name in self.names:
            Path(name).write_text("run 2") if name.endswith(".csv") else upload(f"{self.address}/{name}")


@pytest.mark.parametrize(
    ("names", "sent", "kept"),
    [
        (["new.csv", "1.pt", "1.pt"], ["1.pt", "1.pt"], []),
        (["new.csv", "1.pt", "best.pt", "2.pt"], ["1.pt"], ["2.pt", "best.pt"]),
        (["new.csv", "earlier.csv", "1.pt"], [], ["1.pt"]),
    ],
)
def test_a_whole_run_sends_what_is_new_until_it_changes_something_earlier(server, folder, names, sent, kept):
    Path("earlier.csv").write_text("run 1")
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trial = run(trainer.fit, Uploading(server[0], names), DataLoader(torch.ones(4, 1), 2), nprocs=1)
    assert_healthy(trial)
    assert server[1] == [f"PUT /{name}" for name in sent]
    assert (Path("earlier.csv").read_text(), Path("new.csv").exists()) == ("run 1", not kept)
    if kept:
        said = " ".join(trial.notes)
        copies = Path(said.partition("own versions are in ")[2].partition(",")[0])
        assert {path.name: path.read_bytes() for path in copies.rglob("*.pt")} == dict.fromkeys(kept, b"smoke")
        assert (f"which stay: {server[0]}/1.pt" in said) == bool(sent)


def test_each_cell_of_live_ranks_that_undo_is_diverted_and_says_so(server):
    ranks = dn.start(2, "cpu", files="undo")
    try:
        ranks.run("import fsspec\nfs = fsspec.filesystem('http')")
        for name in ("1.pt", "2.pt"):
            cell = ranks.run(f"fs.pipe('{server[0]}/{name}', b'x')")
            said = [note for note in cell.notes if "127.0.0.1" in note]
            assert said == [f"These remote writes were not sent: {server[0]}/{name}."]
    finally:
        ranks.close()
    assert server[1] == []
