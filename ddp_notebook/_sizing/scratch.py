"""What CUDA's kernels take from the allocator for themselves, which no operator's result shows."""

from typing import Any

import torch

_HOPPER = 9
_BLAS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv")


def workspace(operator: Any, capability: int) -> int:
    """cuBLAS keeps one for each thread and stream, and a backward pass has a thread of its own."""
    if operator.overloadpacket.__name__ not in _BLAS:
        return 0
    return 32 * 2**20 if capability >= _HOPPER else 8 * 2**20 + 128 * 2**10


def temporaries(operator: Any, tensors: list[torch.Tensor]) -> list[int]:
    """In bytes. They are there beside the results while the kernel runs."""
    match operator.overloadpacket.__name__:
        case "_softmax_backward_data":  # the gradient times the output
            return [tensors[0].nbytes]
        case "_scaled_dot_product_flash_attention_backward" | "_scaled_dot_product_cudnn_attention_backward":
            # The queries' gradient is summed in float32, and heads that share a key each get a gradient for it.
            query, key = tensors[1:3]
            shared = query.size(1) // key.size(1)
            return [4 * query.numel(), *[shared * key.nbytes] * (2 if shared > 1 else 0)]
        case "_scaled_dot_product_efficient_attention_backward":
            return [4 * tensors[1].numel()]
    return []
