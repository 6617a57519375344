"""The list of transports."""

import threading

import pytest

import ddp_notebook as dn
from ddp_notebook._check import TRANSPORTS


@pytest.mark.parametrize("name", TRANSPORTS)
def test_each_is_documented_and_has_a_snippet(name):
    assert f'"{name}"' in dn.check.__doc__
    assert "the_object" in compile(TRANSPORTS[name].snippet.format(obj="the_object"), name, "exec").co_names


def test_a_finding_holds_the_transports_error_as_a_field():
    (finding,) = dn.check([threading.Lock()], transport=["pickle", "deepcopy"]).findings
    assert finding.errors == ("TypeError: cannot pickle '_thread.lock' object",)
