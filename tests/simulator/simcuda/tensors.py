"""Finds the tensors among arguments, and shows their bytes as the CPU's."""

import torch

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
relabel = torch.ops.sim.relabel.default


def on_host(tensor):
    return relabel(tensor, -1) if tensor.is_cuda else tensor


def mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)(mapped(function, each) for each in value) if type(value) in (list, tuple) else value


def listed(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for each in value for tensor in listed(each)] if type(value) in (list, tuple) else []
