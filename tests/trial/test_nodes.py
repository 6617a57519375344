"""Two machines are two network namespaces joined by a veth pair."""

import importlib
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest
import torch
import torch.distributed as dist
from trials import is_gone, only, replica, run, values, wait_for

pytestmark = pytest.mark.slow

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation, and only inside our own namespaces


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"ddp{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def ssh(hosts, tmp_path):
    """The prefix that reaches the second host from the first, through a real sshd."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not sshd:
        pytest.skip("needs sshd")
    os.makedirs("/run/sshd", exist_ok=True)
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    settings = [f"ListenAddress={ADDRESSES[1]}", f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none"]
    command = [sshd, "-D", "-f", os.devnull, "-h", key, *(f"-o{setting}" for setting in settings)]
    with subprocess.Popen(["ip", "netns", "exec", hosts[1], *command]) as server:
        try:
            prefix = (
                f"ip netns exec {hosts[0]} ssh -F none -i {key} -oBatchMode=yes -oStrictHostKeyChecking=no "
                f"-oUserKnownHostsFile={tmp_path}/known -oLogLevel=ERROR {ADDRESSES[1]}"
            )
            wait_for(lambda: subprocess.run([*prefix.split(), "true"], capture_output=True).returncode == 0, 20)
            yield prefix
        finally:
            server.terminate()


def test_two_nodes_train_together_and_the_odd_rank_is_named(hosts, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # the nodes do not get our sys.path
    (tmp_path / "only_on_this_machine.py").write_text("def rate(rank): return 0.2 if rank == 3 else 0.1\n")
    rates = importlib.import_module("only_on_this_machine")

    def train(rank, local_rank):
        model, optimizer = replica()
        optimizer.param_groups[0]["lr"] = rates.rate(rank)
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        print("hello from", rank)
        return local_rank, os.environ["GROUP_RANK"]

    trial = run(train, nodes=[f"ip netns exec {name}" for name in hosts], master_addr=ADDRESSES[0])
    assert only(trial, "replica-divergence").ranks == (3,)
    assert [rank.value for rank in trial.ranks] == [(0, "0"), (1, "0"), (0, "1"), (1, "1")]
    assert [hosts[1] in rank.node for rank in trial.ranks] == [False, False, True, True]
    assert "hello from 2" in trial.ranks[2].log


def listening_addresses():
    """In a rank: of its whole network namespace."""
    dist.barrier()
    found = {each.laddr.ip.removeprefix("::ffff:") for each in psutil.net_connections("tcp") if each.status == "LISTEN"}
    dist.barrier()
    return found


def test_nodes_listen_only_towards_each_other_though_the_first_knows_its_name_as_loopback(hosts, tmp_path):
    prefixes = []
    for name, address in zip(hosts, ["127.0.1.1", ADDRESSES[0]], strict=True):
        (tmp_path / name).write_text(f"127.0.0.1 localhost\n{address} gpu1\n")
        # `ip netns exec` gives the command mounts of its own.
        prefixes.append(f"ip netns exec {name} sh -c 'mount --bind {tmp_path / name} /etc/hosts && exec \"$0\"'")
    trial = run(listening_addresses, nprocs=1, nodes=prefixes, master_addr="gpu1", timeout=200, files="undo")
    assert not [note for note in trial.notes if "connected" in note]
    assert values(trial) == [{address} for address in ADDRESSES]


def test_an_address_on_no_interface_is_served_on_the_one_that_leads_to_the_peers(hosts):
    code = (
        "from ddp_notebook._processes import group_store\n"
        f"print(group_store.listen('198.51.100.7', 0, '{ADDRESSES[1]}').getsockname()[0])"
    )
    said = subprocess.check_output(["ip", "netns", "exec", hosts[0], sys.executable, "-c", code], text=True)
    assert said.strip() == ADDRESSES[0]


def test_a_node_that_cannot_connect_to_the_first_says_where_it_tried(hosts):
    prefixes = [f"ip netns exec {name}" for name in hosts]
    finding = only(run(lambda: None, nprocs=1, nodes=prefixes, master_addr="192.0.2.9", timeout=200), "node")
    assert "does not answer at 192.0.2.9" in finding.message


def test_a_node_behind_ssh_whose_link_is_cut_is_named_and_ends_its_ranks(hosts, ssh, tmp_path):
    def train(rank):
        dist.barrier()
        (tmp_path / f"{rank}.pid").write_text(str(os.getpid()))
        while True:
            dist.barrier()
            time.sleep(0.1)

    ranks = []

    def cut():
        wait_for(lambda: len([file for file in tmp_path.glob("*.pid") if file.read_text()]) == 2, 120)
        ranks.extend(psutil.Process(int(file.read_text())) for file in tmp_path.glob("*.pid"))
        ip("-n", hosts[1], "link", "set", "wire", "down")

    threading.Thread(target=cut, daemon=True).start()
    trial = run(train, nprocs=1, nodes=[f"ip netns exec {hosts[0]}", ssh], master_addr=ADDRESSES[0])
    finding = only(trial, "node")
    assert (finding.ranks, trial.ranks[1].state) == ((1,), "lost")
    assert "Node 1" in finding.message
    assert "vanished" in finding.message
    wait_for(lambda: all(map(is_gone, ranks)), 10)
    # sshd's own end of the connection would otherwise wait for TCP to give up.
    for pid in subprocess.run(["ip", "netns", "pids", hosts[1]], capture_output=True, text=True).stdout.split():
        subprocess.run(["kill", pid], capture_output=True)


def test_a_node_that_cannot_be_reached_is_named_with_what_it_said():
    finding = only(run(lambda: None, nodes=["sh -c 'echo no route to host >&2' --"]), "node")
    assert "cannot be reached" in finding.message
    assert "    no route to host" in finding.message
    assert "No such file" in only(run(lambda: None, nodes=["no-such-command gpu1"]), "node").message


def test_a_node_without_the_package_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    trial = run(lambda: None, nodes=[f"env -C {tmp_path} -u PYTHONPATH"], python=str(tmp_path / "bin" / "python"))
    assert "lacks the package" in only(trial, "node").message


def test_a_node_with_another_torch_is_named(tmp_path):
    (tmp_path / "torch-1.0.dist-info").mkdir()
    (tmp_path / "torch-1.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    assert "has torch 1.0" in only(run(lambda: None, nodes=[f"env PYTHONPATH={tmp_path}"]), "node").message
