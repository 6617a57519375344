"""Switches off what rightly makes a row's result depend on its share: dropout, and BatchNorm's statistics."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional

from ddp_notebook._internals import patching
from ddp_notebook._measuring.log import Measurer
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener

_DROPPING = re.compile(r"(Dropout(\dd)?|DropPath|DropConnect|StochasticDepth)$")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class LayerSwitch(Measurer):
    """For the whole run. It remarks on each thing that it found active."""

    def rests_on(self) -> list[Listener]:
        return [forward]

    def install(self) -> None:
        for name in _DROPOUTS:
            patching.wrap((functional, name), self._drop_nothing)
        patching.wrap((functional, "scaled_dot_product_attention"), self._attend)
        if "BatchNorm" in self._measure.switches_off:
            patching.wrap((functional, "batch_norm"), self._normalise)

    @forward.entered.hear
    def _on_entry(self, module: nn.Module, inputs: object) -> None:
        """Before DataParallel copies the layers, since a replica must not be written to."""
        for layer in module.modules() if len(forward.running) == 1 else ():
            self._on_call(layer)

    @forward.calling.hear
    def _on_call(self, layer: nn.Module) -> None:
        """For layers that do not go through torch's functions."""
        if not layer.training:
            return
        if isinstance(layer, nn.RNNBase) and layer.dropout:
            layer.dropout = 0.0
            self._remark("dropout")
        elif isinstance(layer, nn.SyncBatchNorm) and "BatchNorm" in self._measure.switches_off:
            layer.eval()
            self._remark("BatchNorm")
        elif _DROPPING.search(type(layer).__name__) and type(layer).__module__ != nn.Dropout.__module__:
            layer.training = False
            self._remark("dropout")

    def _drop_nothing(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments(original, args, kwargs)
        if given["training"] and given["p"]:
            self._remark("dropout")
        return given["input"]

    def _attend(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args[4] if len(args) > 4 else kwargs.pop("dropout_p", 0):  # a builtin, which has no signature to bind
            self._remark("dropout")
        return original(*args[:4], *[0.0] * (len(args) > 4), *args[5:], **kwargs)

    def _normalise(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _arguments(original, args, kwargs)
        if given["training"]:
            self._remark("BatchNorm")
            zeros = given["input"].new_zeros(given["input"].shape[1])
            given |= {"training": False, "running_mean": zeros, "running_var": zeros + 1}
        return original(**given)

    def _remark(self, what: str) -> None:
        self._log.remark(what, "switched off")


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
