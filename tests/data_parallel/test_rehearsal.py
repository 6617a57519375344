import pytest
from dp_models import HEALTHY, RAISING, SILENT, rehearse_all


@pytest.fixture(scope="module")
def rehearsed():
    return rehearse_all("cpu")


def text(finding):
    return f"{finding.message}\n{finding.fix}"


@pytest.mark.parametrize("name", RAISING)
def test_fault_that_raises_is_one_error_at_the_users_line(rehearsed, name):
    _, kind, words = RAISING[name]
    (finding,) = rehearsed[name].findings
    assert (finding.kind, finding.severity) == (kind, "error")
    assert words in text(finding)
    assert finding.locations[0].file.endswith("dp_models.py")


@pytest.mark.parametrize("name", SILENT)
def test_silent_fault_is_named(rehearsed, name):
    _, kind, words = SILENT[name]
    finding = rehearsed[name].findings[0]
    assert finding.kind == kind
    assert words in text(finding)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model_gets_no_finding(rehearsed, name):
    assert not rehearsed[name].error
    assert not rehearsed[name].findings, rehearsed[name].findings[0].traceback
    assert len(rehearsed[name].losses) == 3
