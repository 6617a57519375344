"""A rank whose pdb is quit cuts its peers off, and their events may be heard in any order."""

import itertools

import pytest
from generated import replay

from ddp_notebook._protocol.events import Debugging, Exited, Failure, Interrupted, Raised


def findings_in_each_order(peers_failure):
    quitting, peer = [Debugging(False), Interrupted(), Exited(130)], [Raised(peers_failure, "run"), Exited(1)]
    for turns in set(itertools.permutations([0] * len(quitting) + [1] * len(peer))):
        own = iter(quitting), iter(peer)
        heard = [(0, Debugging(True)), *((rank, next(own[rank])) for rank in turns)]
        yield tuple(finding.kind for finding in replay(2, heard).findings("stopped"))


@pytest.mark.parametrize(
    ("failure", "kinds"),
    [
        (Failure("RuntimeError", "Connection closed by peer", "", disconnected=True), ()),
        (Failure("KeyError", "'label'", ""), ("exception",)),
    ],
)
def test_a_peer_is_blamed_only_for_an_error_of_its_own(failure, kinds):
    assert set(findings_in_each_order(failure)) == {kinds}
