"""Tells from an error that the code wants GPUs where there are none, or real ones where they are pretend."""

import re

_NO_GPU = re.compile(
    r"not compiled with CUDA|CUDA enabled|no NVIDIA driver|No CUDA GPUs|dummy base class|'CUDA' backend|ATen_cuda"
    r"|linked with support for cuda|has no attribute '_cuda_|type torch\.cuda\.\w+ not available"
)
_WANTS_GPUS = re.compile(
    r"Cannot access accelerator device|deserialize object on a CUDA device|doesn't have NCCL built in"
    r"|ProcessGroupNCCL is only supported with GPUs|device_ids and output_device arguments only work"
    r"|SyncBatchNorm (layers only work|expected input tensor to be on GPU)|No pinned memory allocator"
    r"|FSDP needs a non-CPU accelerator|Accelerator expected|CUDA driver version is insufficient"
    r"|No supported gpu backend|CUDAAccelerator` can not run|machine only has: \[\]"
    r"|(fp16|bf16|FP16|BF16)\b.*\b(GPU|gpu|CUDA)|--tf32 requires|ZeroDivisionError: .*\n.*device_count\("
)
_WANTS_REAL_ONES = re.compile(
    r"CUDA_HOME|libcuda\w*\.so|libnvidia|libnvrtc|\bnvcc\b|[Tt]riton|active drivers|cudaError|NVML|nvidia-smi"
    r"|from the 'CPU' backend|kernel (registered )?for (device type )?\"?'?cpu|must be (a |an |on )?(CUDA|GPU)"
    r"|is_cuda\(\)|not implemented for '(Half|BFloat16|Float8\w+|ComplexHalf)'|PREMUL_SUM with Gloo"
    r"|no attribute 'ProcessGroupNCCL'|name 'ProcessGroupNCCL'|(does not support|not supported on) .*CPU"
)
_OF_NCCL = "Tensors must be CUDA and dense"


class NeedsRealCuda(RuntimeError):
    pass


def says_there_is_no_gpu(text: str) -> bool:
    return bool(_NO_GPU.search(text))


def wants_gpus(text: str) -> bool:
    return bool(_NO_GPU.search(text) or _WANTS_GPUS.search(text))


def wants_real_gpus(error: BaseException, text: str) -> bool:
    is_ours = _OF_NCCL in text or "No CUDA GPUs" in text
    return isinstance(error, NeedsRealCuda) or (
        not is_ours and bool(_NO_GPU.search(text) or _WANTS_REAL_ONES.search(text))
    )
