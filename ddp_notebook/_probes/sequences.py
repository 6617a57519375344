"""In the first pass, finds the layers that ranks run on their own rows of one input, as in sequence parallelism."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener


@dataclass
class _LayerOutput:
    parameters: list[int]  # their ids
    rows: int
    elements: int
    gathered_by: tuple[int, ...] = ()


class SplitSequences(Listener):
    """Such a layer's outputs are gathered as more rows for the next layer. A slice's would be gathered as columns."""

    name = "split-sequence"

    def __init__(self) -> None:
        self.marks: dict[int, int] = {}  # by a parameter's id; equal on the ranks that share out its rows
        self._latest: _LayerOutput | None = None

    @forward.left.hear
    def _on_leave(self, module: nn.Module, output: object) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if not (own := list(module.parameters(recurse=False))):
            return
        earlier, self._latest = self._latest, None
        if not (isinstance(output, torch.Tensor) and is_plain(output) and output.dim() > 1 and output.numel()):
            return
        rows = output.numel() // output.shape[-1]
        if earlier and rows == earlier.rows * len(earlier.gathered_by):
            self.marks |= dict.fromkeys(earlier.parameters, zlib.crc32(ascii(earlier.gathered_by).encode()))
        if all(parameter.shape[:1] == output.shape[-1:] for parameter in own):  # its last dimension is its features
            self._latest = _LayerOutput(list(map(id, own)), rows, output.numel())

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        is_whole = self._latest and [tensor.numel() for tensor in exchange.given] == [self._latest.elements]
        if self._latest and is_whole and exchange.primitive == "all_gather":
            self._latest.gathered_by = tuple(sorted(exchange.members))

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        self.rest()
