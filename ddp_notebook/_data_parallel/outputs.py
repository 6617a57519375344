"""Outputs that DataParallel's gather rejects or garbles."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddp_notebook._data_parallel.devices import place
from ddp_notebook._data_parallel.lines import present, quoted, returned_at
from ddp_notebook._findings import Finding, Location, Severity, a
from ddp_notebook._pretend_gpus.data_parallel import ON_THE_CPU
from ddp_notebook._training import batches

_AS_TENSOR = "Return a tensor on the input's device, and call .item() or .tolist() after DataParallel has gathered it."


class Outputs:
    """Joins the replicas' outputs as gather does. Where that fails it keeps the first replica's, and goes on."""

    def __init__(
        self,
        gather: Callable[[Sequence[Any]], Any],
        function: Any,
        shares: Sequence[int],
        dim: int,
        made_at: Callable[[torch.Tensor], Location | None],
    ) -> None:
        self.gather, self.function = gather, function
        self.shares, self.dim, self.made_at = shares, dim, made_at
        self.findings: list[Finding] = []

    def join(self, values: Sequence[Any], path: str = "output", key: str = "") -> Any:
        first, kind = values[0], type(values[0]).__name__

        def report(
            problem: str, fix: str, severity: Severity = "error", made: Location | None = None, error: str = ""
        ) -> Any:
            lines = present(made, returned_at(self.function, key))
            message = f"{path} {problem}{quoted(*lines)}"
            self.findings.append(
                Finding("gather", severity, message, fix, (path,), locations=lines, errors=(error,) * bool(error))
            )
            return first

        if len({torch.Tensor if isinstance(value, torch.Tensor) else type(value) for value in values}) > 1:
            kinds = ", ".join(type(value).__name__ for value in values)
            return report(
                f"differs in type between the replicas ({kinds}), so gather fails or drops it.",
                "Return the same structure whatever the rows hold; use an empty or zero tensor in place of None.",
            )
        if first is None:
            return None
        if isinstance(first, torch.Tensor):
            return self._join_tensors(values, report)
        if isinstance(first, (str, bytes)):
            garbled = 'turns into text such as "<map object at 0x7f...>"' if isinstance(first, str) else "fails"
            return report(
                f"is {a(kind)}, which gather {garbled}.\nIt treats a string as a sequence of outputs.",
                "Return an index as a tensor, and look the text up outside the model.",
            )
        if isinstance(first, (int, float, complex)):
            said = f"'{kind}' object is not iterable"
            return report(f'is a Python {kind}, which gather cannot join: "{said}".', _AS_TENSOR, error=said)
        if isinstance(first, (dict, list, tuple)) and not isinstance(first, torch.Size):
            return self._join_parts(values, path, key, report)
        try:
            return self.gather(values)
        except Exception as error:  # gather iterates over the user's object and calls its class
            return report(
                f"is {a((type(first).__module__.partition('.')[0] + '.') * batches.is_array(first) + kind)}, "
                f"which gather cannot join: {type(error).__name__}: {error}",
                "Return tensors, alone or in a tuple, dict or NamedTuple, and build the object outside the model.",
            )

    def _join_tensors(self, tensors: Sequence[torch.Tensor], report: Callable[..., Any]) -> Any:
        on_cpu = next((tensor for tensor in tensors if place(tensor) is None), None)
        if on_cpu is not None:
            return report(
                f'is a CPU tensor, which gather rejects: "{ON_THE_CPU}".',
                "Make it with device=x.device, or keep it on the GPU and call .cpu() after DataParallel has gathered "
                "it.",
                made=self.made_at(on_cpu),
                error=ON_THE_CPU,
            )
        dim, shapes = self.dim, " and ".join(str(list(tensor.shape)) for tensor in tensors[:4])
        if len({(t.dim(), t.shape[:dim], t.shape[dim + 1 :]) for t in tensors}) > 1 or 0 < tensors[0].dim() <= dim:
            return report(
                f"has the shapes {shapes} on the replicas, and gather can join them only along dimension {dim}.",
                "Pad to a size that does not depend on the replica's rows (total_length= in pad_packed_sequence), "
                "keep the batch dimension first, and give squeeze() a dimension.",
            )
        pairs = list(zip(tensors, self.shares, strict=False))
        if dim == 0 and all(rows and t.dim() > 2 and t.shape[1] == rows and t.shape[0] % rows for t, rows in pairs):
            report(
                f"has the shapes {shapes} on the replicas: its batch seems to be dimension 1, and gather joins "
                "dimension 0.",
                "Return it with the batch first, as in .transpose(0, 1).",
                "warning",
            )
        return self.gather(tensors)

    def _join_parts(self, values: Sequence[Any], path: str, key: str, report: Callable[..., Any]) -> Any:
        first = values[0]
        held = [dict(batches.parts(value)) for value in values]
        if any(parts.keys() != held[0].keys() for parts in held):
            return report(
                f"has different {'keys' if isinstance(first, dict) else 'lengths'} on the replicas, so gather fails "
                "or drops some.",
                "Return the same structure from every replica: stack or pad the items into one tensor.",
            )
        if (
            not isinstance(first, dict)
            and len(first) > 1
            and all(isinstance(item, (str, int, float)) for item in first)
        ):
            kind = type(first[0]).__name__
            effect = "garbles" if isinstance(first[0], str) else "cannot join"
            return report(f"is {a(type(first).__name__)} of Python {kind} values, which gather {effect}.", _AS_TENSOR)
        if type(first) is list and self._one_item_for_each_row(values):
            report(
                "seems to have one item for each row. Gather joins the replicas' lists item by item, which mixes rows.",
                "Stack or pad the items into one tensor with the batch first.",
                "warning",
            )
        joined = [
            self.join(
                [parts[step] for parts in held], path + step, step.strip(".[]'\"") if not step[1].isdigit() else key
            )
            for step in held[0]
        ]
        try:
            if isinstance(first, dict):
                return type(first)(pair for pair in zip(first, joined, strict=True))
            return first._make(joined) if hasattr(first, "_fields") else type(first)(iter(joined))
        except Exception as error:  # the class may be the user's
            return report(
                f"is {a(type(first).__name__)}, which gather cannot rebuild from its items: {error}",
                "Return a plain dict or tuple.",
            )

    def _one_item_for_each_row(self, lists: Sequence[list[Any]]) -> bool:
        return all(
            len(items) == rows > 1 and all(isinstance(t, torch.Tensor) and t.dim() and len(t) != rows for t in items)
            for items, rows in zip(lists, self.shares, strict=False)
        )
