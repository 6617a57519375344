"""The private names of others that the package leans on, each with what it serves. None is used except through here."""

from contextlib import nullcontext

from ddp_notebook._internals.lookup import Name

# Autograd.
RUN_BACKWARD = Name("torch.autograd:_engine_run_backward", "seeing backward passes")

# Function modes, and real GPUs.
HAS_MODES = Name("torch._C:_is_torch_function_mode_enabled", "reading tensors past function modes", spare=bool)
WITHOUT_MODES = Name("torch._C:DisableTorchFunction", "reading tensors past function modes", spare=nullcontext)
MODE_STACK = Name("torch.overrides:_get_current_function_mode_stack", "following tensors onto GPUs", spare=list)
CUDA_START = Name("torch.cuda:_lazy_init", "hearing that the code uses CUDA")  # C++ calls it too
EXCHANGE_DEVICE = Name("torch.cuda:_maybe_exchange_device", "giving a rank its GPU", spare=int)
IN_BAD_FORK = Name("torch.cuda:_is_in_bad_fork", "telling whether an import has started CUDA", spare=bool)
RAW_STREAM = Name("torch._C:_cuda_getCurrentRawStream", "following NCCL's queue", optional=True)
FOREACH_NORM = Name("torch:_foreach_norm", "reading gradients on a GPU")
GROUP_REGISTRY = Name("torch.distributed.distributed_c10d:_world", "telling which groups use NCCL")
FIND_BUILTIN = Name("torch.jit._builtins:_find_builtin", "TorchScript", optional=True)
REGISTER_BUILTIN = Name("torch.jit._builtins:_register_builtin", "TorchScript", optional=True)

# Pretend GPUs.
PRETENDING = "pretend GPUs"
THREAD_BODY = Name("threading:Thread._bootstrap_inner", PRETENDING)
SCRIPT_FUNCTION = Name("torch.jit:ScriptFunction.__call__", PRETENDING, optional=True)
SCRIPT_METHOD = Name("torch:ScriptMethod.__call__", PRETENDING, optional=True)
PARSE_TO = Name("torch._C:_nn._parse_to", PRETENDING)
IS_WRAPPED = Name("torch._C:_functorch.is_functorch_wrapped_tensor", PRETENDING)
UNWRAP = Name("torch._C:_functorch.get_unwrapped", PRETENDING)
MAKE_WRAPPER = Name("torch:Tensor._make_wrapper_subclass", PRETENDING)
STORAGE_MOVE = Name("torch.storage:_to", PRETENDING)
REBUILD = Name("torch._utils:_rebuild_tensor", PRETENDING)  # of a pickled tensor, over its storage
DEVICE_MODE = Name("torch.utils._device:DeviceContext", PRETENDING)
DEVICE_CONSTRUCTORS = Name("torch.utils._device:_device_constructors", PRETENDING)
GROUP_BY_DEVICE = Name("torch._C:_group_tensors_by_device_and_dtype", PRETENDING)
CHECKPOINT_CHECKS = Name("torch.utils.checkpoint:_allowed_determinism_checks_to_fns", PRETENDING)
DISPATCH_MODE = Name("torch.utils._python_dispatch:TorchDispatchMode", PRETENDING)
HAS_KERNEL = Name("torch._C:_dispatch_has_computed_kernel_for_dispatch_key", PRETENDING)
MESH_DEVICE_TYPE = Name("torch.distributed.device_mesh:DeviceMesh._device_type", PRETENDING, on_instances=True)
MESH_HAS_GENERATORS = Name("torch.distributed.tensor._dispatch:is_rng_supported_mesh", PRETENDING)
RANDOM_TRACKER = Name("torch.distributed.tensor._random:OffsetBasedRNGTracker.__init__", PRETENDING)
RANDOM_REGION = Name("torch.distributed.tensor._random:OffsetBasedRNGTracker._distribute_region", PRETENDING)
OBJECTS_DEVICE = Name("torch.distributed.distributed_c10d:_get_object_coll_device", PRETENDING)
VERIFY_MODEL = Name("torch.distributed:_verify_params_across_processes", PRETENDING)
BROADCAST_MODEL = Name("torch.distributed:_broadcast_coalesced", PRETENDING)
WORK_FROM_FUTURE = Name("torch._C._distributed_c10d:_create_work_from_future", PRETENDING)
SCATTER = Name("torch.nn.parallel.scatter_gather:Scatter", PRETENDING)
GATHER = Name("torch.nn.parallel.scatter_gather:Gather", PRETENDING)
REPLICATE_TENSORS = Name("torch.nn.parallel.replicate:_broadcast_coalesced_reshape", PRETENDING)
IS_REPLICA = Name("torch.nn:Module._is_replica", "watching DataParallel", on_instances=True)
REPLICA_PARAMETERS = Name("torch.nn:Module._former_parameters", "watching DataParallel", on_instances=True)
GROUP_CONSTRUCTOR = Name("torch.distributed.distributed_c10d:_new_process_group_helper", "following process groups")
NEXT_BATCH = Name("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "seeing batches")


def every() -> dict[str, Name]:
    return {key: name for key, name in globals().items() if isinstance(name, Name)}
