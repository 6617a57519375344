import pytest
from dp_models import HEALTHY, RAISING, SILENT


def text(finding):
    return f"{finding.message}\n{finding.fix}"


@pytest.mark.parametrize("name", RAISING)
def test_fault_that_raises_is_one_error_at_the_users_line(run, name):
    case, kind, words = RAISING[name]
    (finding,) = run(*case.build()).findings
    assert (finding.kind, finding.severity) == (kind, "error")
    assert words in text(finding)
    assert finding.locations[0].file.endswith("dp_models.py")


@pytest.mark.parametrize("name", SILENT)
def test_silent_fault_is_named(run, name):
    case, kind, words = SILENT[name]
    finding = run(*case.build()).findings[0]
    assert finding.kind == kind
    assert words in text(finding)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_model_gets_no_finding(run, name):
    result = run(*HEALTHY[name].build())
    assert result.findings == []
    assert len(result.value["metrics"]["losses"]) == 3
