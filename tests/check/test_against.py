import json
import threading

import check_objects as c
import pytest
from real_transports import check


def test_it_says_what_broke_what_was_mended_and_which_versions_changed(tmp_path):
    file = check(c.Box(old=threading.Lock(), same=threading.Lock()), name="before").save(tmp_path / "before.json")
    saved = json.loads(file.read_text())
    saved["versions"]["torch"] = "1.4.0"
    file.write_text(json.dumps(saved))
    report = check(c.Box(new=c.closure_over(1), same=threading.Lock()), name="now", against=file)
    assert [finding.paths for finding in report.changes.broke] == [("now.new",)]
    assert [finding.paths for finding in report.changes.mended] == [("before.old",)]
    assert [row[:2] for row in report.changes.versions] == [("torch", "1.4.0")]
    assert "1.4.0" in str(report)


def test_a_report_of_another_transport_is_refused():
    with pytest.raises(ValueError, match="same transport"):
        check([], against=check([], "yaml"))
