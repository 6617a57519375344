"""What the kernel is told about a rank's return value, apart from the value itself."""

import dataclasses
import os
import reprlib

import torch

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Found
from ddp_notebook._stacks import reporting

_MAX_SUMMARY = 200
_SECONDS_FOR_CHECK = 20


class _Brief(reprlib.Repr):
    """Never calls a user's `repr`, which could be slow or have effects."""

    def repr_instance(self, x: object, level: int) -> str:
        return repr(x) if type(x) in (bool, float, type(None)) else f"<{type(x).__name__}>"

    def repr_Tensor(self, x: object, level: int) -> str:
        if type(x) is torch.Tensor and not x.dim() and x.is_floating_point() and not x.is_meta:
            return f"tensor({x.item():.4g})"
        return f"<Tensor {list(getattr(x, 'shape', ()))}>"


def summary(value: object) -> str:
    try:
        return _Brief().repr(value)[:_MAX_SUMMARY]
    except Exception:  # a class of the user's that is named like a builtin
        return f"<{type(value).__name__}>"


def explain(value: object, error: Exception) -> None:
    """Names what in `value` cannot be sent back, by its path."""
    from ddp_notebook import _check

    report = _check.check_shipment(value, name="value", timeout=_SECONDS_FOR_CHECK)
    culprits = [finding for finding in report.findings if finding.severity == "error"]
    for finding in culprits:
        message = f"The return value cannot be sent back to the notebook: {finding.message}"
        outbox.send(Found(dataclasses.replace(finding, message=message, ranks=(int(os.environ.get("RANK", 0)),))))
    if not culprits:
        reporting.report(error, "return")
