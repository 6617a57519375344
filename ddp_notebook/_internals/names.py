"""The private names of others that the package leans on, each with what it serves. None is used except through here."""

from contextlib import nullcontext
from typing import Any

from ddp_notebook._internals.lookup import Name

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_C10D = "torch.distributed.distributed_c10d"
_FSDP = "torch.distributed.fsdp._fully_shard"
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_DEEPSPEED = "deepspeed.runtime.engine:DeepSpeedEngine"
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_DYNAMO = "torch._C._dynamo.eval_frame"


def _field(path: str, serves: str, **options: Any) -> Name:
    return Name(path, serves, on_instances=True, **options)


def _lightning(path: str, serves: str) -> tuple[Name, ...]:
    return tuple(Name(f"{package}.{path}", serves) for package in ("lightning.pytorch", "pytorch_lightning"))


def _nothing(*args: object) -> None:
    pass


# Autograd.
RUN_BACKWARD = Name("torch.autograd:_engine_run_backward", "seeing backward passes")
GRAPH_TASK_ID = Name("torch._C:_current_graph_task_id", "telling backward passes from forward ones")
QUEUE_CALLBACK = Name("torch.autograd:Variable._execution_engine.queue_callback", "seeing DDP wait for its gradients")
IS_PROFILING = Name("torch.autograd.profiler:_is_profiler_enabled", "staying out of your profile", spare=False)
RECORD_OPERATORS = Name("torch.autograd:_enable_record_function", "staying out of your profile", spare=_nothing)

# Modules, tensors and loaders.
MODULE_CALL = Name("torch.nn:Module._call_impl", "seeing layers run")
OWN_PARAMETERS = _field("torch.nn:Module._parameters", "reading a module's tensors", spare={})
OWN_BUFFERS = _field("torch.nn:Module._buffers", "reading a module's tensors", spare={})
OWN_MODULES = _field("torch.nn:Module._modules", "reading a module's layers")
UNSAVED_BUFFERS = _field("torch.nn:Module._non_persistent_buffers_set", "comparing only saved buffers")
CLIP_WITH_NORM = Name("torch.nn.utils.clip_grad:_clip_grads_with_norm_", "seeing gradients clipped")
INIT_OPTIMIZER_STATE = Name("torch.distributed.checkpoint.state_dict:_init_optim_state", "counting only real steps")
SPARSE_VALUES = Name("torch:Tensor._values", "reading sparse gradients")
SWAP_MEMORY = Name("torch:UntypedStorage._swap_data_ptr_", "sharing a target's tensors between ranks", optional=True)
NEXT_BATCH = Name(f"{_LOADER}.__next__", "seeing batches")
NEXT_INDICES = Name(f"{_LOADER}._next_index", "seeing which samples are read")
INDICES_TO_COME = _field(f"{_LOADER}._sampler_iter", "skipping to a loader's last batch")
FETCH = Name("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch", "seeing random augmentations")

# Storages, pickling and settings.
HAS_STORAGE = Name("torch._C:_has_storage", "telling which tensors have memory", spare=lambda tensor: True)
WITHOUT_SUBCLASSES = Name("torch._C:DisableTorchFunctionSubclass", "running no tensor's code", spare=nullcontext)
UNTYPED_STORAGE = _field("torch:TypedStorage._untyped_storage", "reading storages with no warning", spare=None)
STORAGE_ADDRESS = _field("torch:UntypedStorage._cdata", "telling which tensors share memory", spare=None)
SHARED_DESCRIPTOR = Name("torch:UntypedStorage._get_shared_fd", "counting descriptors", spare=_nothing)
WEIGHTS_UNPICKLER = Name("torch._weights_only_unpickler:Unpickler", "checking weights_only", spare=None)
PRINT_OPTIONS = Name("torch._tensor_str:PRINT_OPTS", "printing tensors as the notebook does", spare=_nothing)

# Operators, modes and tracers.
ALL_OPERATORS = Name("torch._C:_dispatch_get_all_op_names", "listing collectives")
OPERATOR_SCHEMA = _field("torch._ops:OpOverload._schema", "listing collectives")
KEYS_AFTER = Name("torch._C:_dispatch_keyset_full_after", "seeing collectives and random draws")
DISPATCH_MODES = Name("torch._C:_len_torch_dispatch_stack", "staying out of dispatch modes")
TRACING_STATE = Name("torch._C:_get_tracing_state", "staying out of traces")
FUNCTORCH_IS_ACTIVE = Name("torch._C:_are_functorch_transforms_active", "staying out of torch.func")

# torch.compile.
COMPILE_FRAME = Name("torch._dynamo.convert_frame:_compile", "leaving compiled modules alone")
SKIP_CODE = Name("torch._dynamo.eval_frame:skip_code", "staying out of torch.compile", spare=_nothing)
CURRENT_TRACER = Name("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", "seeing compiled steps")
FRAME_ACTION = Name(f"{_DYNAMO}:_FrameAction", "cheaper probes", optional=True)  # from torch 2.7, like the next two
FRAME_STRATEGY = Name(f"{_DYNAMO}:_FrameExecStrategy", "cheaper probes", optional=True)
SET_FRAME_STRATEGY = Name(f"{_DYNAMO}:set_code_exec_strategy", "cheaper probes", optional=True)

# Process groups.
NEW_GROUP = Name(f"{_C10D}:_new_process_group_helper", "following process groups")
GROUP_TABLES = Name(f"{_C10D}:_world", "following process groups")
SET_DEFAULT_GROUP = Name(f"{_C10D}:_update_default_pg", "giving live ranks a new group")
UNREGISTER_GROUPS = Name(f"{_C10D}:_unregister_all_process_groups", "giving live ranks a new group")
ABORT_GROUPS = Name(f"{_C10D}:_abort_process_group", "stopping a rank that waits in NCCL", spare=_nothing)
GROUP_BACKEND = Name("torch.distributed:ProcessGroup._get_backend", "pretend NCCL")

# DistributedDataParallel.
DDP_BEFORE_FORWARD = Name(f"{_DDP}._pre_forward", "seeing DDP's forward passes")
DDP_SYNC_BUFFERS = Name(f"{_DDP}._sync_buffers", "telling DDP's collectives from yours")
DDP_BROADCAST = Name(f"{_DDP}._distributed_broadcast_coalesced", "timing DDP's wait for buffers")
DDP_REMOVE_HOOKS = Name(f"{_DDP}._remove_autograd_hooks", "wrapping a live model again", spare=_nothing)
DDP_END_JOIN = Name(f"{_DDP}._sync_final_model", "comparing replicas after a Join")
DDP_COMM_HOOKS = _field(f"{_DDP}._comm_hooks", "knowing of communication hooks")
DDP_DELAYED = _field(f"{_DDP}._delay_all_reduce_params", "knowing of delayed reductions")
DDP_REDUCES_IN_PYTHON = _field(f"{_DDP}._use_python_reducer", "knowing of the Python reducer")
DDP_IGNORED = _field("torch.nn:Module._ddp_params_and_buffers_to_ignore", "what DDP ignores", spare=(), optional=True)

# FSDP2 and DTensor. Neither is imported before the user's code does so.
LOCAL_TENSOR = _field("torch.distributed.tensor:DTensor._local_tensor", "reading shards")
FSDP_ROOT_FORWARD = Name(f"{_FSDP}._fsdp_state:FSDPState._root_pre_forward", "seeing FSDP's forward passes")
FSDP_UNSHARD = Name(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.unshard", "naming its collectives")
FSDP_POST_BACKWARD = Name(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.post_backward", "naming its collectives")
FSDP_REDUCE = Name(f"{_FSDP}._fsdp_param_group:foreach_reduce", "reading FSDP's gradients")
FSDP_CONTEXT = _field(f"{_FSDP}._fsdp_state:FSDPState._state_ctx", "finding FSDP's root")
FSDP_GROUPS = _field(f"{_FSDP}._fsdp_state:FSDPState._fsdp_param_groups", "FSDP's mesh", spare=None, optional=True)
FSDP_GROUP = _field(f"{_FSDP}._fsdp_state:FSDPState._fsdp_param_group", "FSDP's mesh, where a module has one group")
FSDP_MODULE_NAME = _field(f"{_FSDP}._fsdp_param_group:FSDPParamGroup._module_fqn", "naming FSDP's modules")
FSDP_PARAMETER_NAME = _field(f"{_FSDP}._fsdp_param:FSDPParam._param_fqn", "naming FSDP's parameters")
FROM_LOCAL = Name("torch.distributed.tensor._api:_FromTorchTensor.forward", "seeing inputs taken for replicated")
TO_LOCAL = Name("torch.distributed.tensor._api:_ToTorchTensor.forward", "seeing gradients taken for replicated")

# FSDP1, scalers and DeepSpeed.
FSDP1_ROOT_FORWARD = Name(f"{_FSDP1}:_root_pre_forward", "seeing FSDP's forward passes")
FSDP1_FLAT = _field(f"{_FSDP1}:FullyShardedDataParallel._flat_param", "naming FSDP's parameters")
FSDP1_FLATTENED = _field("torch.distributed.fsdp._flat_param:FlatParameter._fqns", "naming FSDP's parameters")
FSDP1_IGNORED = _field(f"{_FSDP1}:FullyShardedDataParallel._ignored_params", "what FSDP ignores")
FSDP1_REPLICAS = _field(f"{_FSDP1}:FullyShardedDataParallel._inter_node_pg", "hybrid sharding")
FSDP1_MESH = _field(f"{_FSDP1}:FullyShardedDataParallel._device_mesh", "hybrid sharding")
SCALE = _field("torch.amp:GradScaler._scale", "comparing scalers", spare=None, optional=True)
DEEPSPEED_STEP = Name(f"{_DEEPSPEED}._take_model_step", "counting its steps")
DEEPSPEED_OPTIMIZER = _field(f"{_DEEPSPEED}.basic_optimizer", "counting its steps", spare=None, optional=True)
DEEPSPEED_REPLICAS = _field(f"{_DEEPSPEED}.seq_data_parallel_group", "knowing its replicas")
DEEPSPEED_SHARD = _field("torch.nn:Parameter.ds_tensor", "reading ZeRO's shards", spare=None, optional=True)

# Comparing under FSDP1. Only some parameters have these.
FSDP1_IS_FLATTENED = _field("torch.nn:Parameter._fsdp_flattened", "joining shards", spare=False, optional=True)
FSDP1_UNPADDED = _field("torch.nn:Parameter._unpadded_unsharded_size", "joining shards", spare=None, optional=True)

# Frameworks, and other libraries.
LIGHTNING_LOG = _lightning("trainer.connectors.logger_connector.result:_ResultCollection.log", "placing metrics")
LIGHTNING_SAVE_BEST = _lightning("callbacks.model_checkpoint:ModelCheckpoint._save_monitor_checkpoint", "metrics")
LIGHTNING_STOP_EARLY = _lightning("callbacks.early_stopping:EarlyStopping._evaluate_stopping_criteria", "metrics")
LIGHTNING_SPAWNED_FIT = _lightning("trainer.trainer:Trainer._fit_impl", "ending a spawned fit after its steps")
LIGHTNING_LAUNCHERS = tuple(
    Name(f"{package}.strategies.ddp:DDPStrategy._configure_launcher", "running in the trial's ranks")
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
)
_CHOOSING = "giving a script pretend GPUs"
LIGHTNING_CHOOSE_DEVICE = (
    *_lightning("trainer.connectors.accelerator_connector:_AcceleratorConnector._choose_auto_accelerator", _CHOOSING),
    Name("lightning.fabric.connector:_Connector._choose_auto_accelerator", _CHOOSING),
    Name("lightning_fabric.connector:_Connector._choose_auto_accelerator", _CHOOSING),
)
LIGHTNING_START_METHOD = _field(
    "lightning.pytorch.strategies:DDPStrategy._start_method", "telling how it starts ranks", spare="", optional=True
)
_TRAINER, _CONNECTOR = "lightning.pytorch:Trainer", "lightning.pytorch.trainer.connectors.accelerator_connector"
_JOINING = "running a Trainer from the notebook"
LIGHTNING_CONNECTOR = _field(f"{_TRAINER}._accelerator_connector", _JOINING)
LIGHTNING_PRECISION = _field(f"{_CONNECTOR}:_AcceleratorConnector._precision_flag", _JOINING)
LIGHTNING_PRECISION_PLUGIN = _field(f"{_CONNECTOR}:_AcceleratorConnector._precision_plugin_flag", _JOINING)
LIGHTNING_LAYER_SYNC = _field(f"{_CONNECTOR}:_AcceleratorConnector._layer_sync", _JOINING)
LIGHTNING_STRATEGY_PRECISION = _field("lightning.pytorch.strategies:Strategy._precision_plugin", _JOINING)
LIGHTNING_STRATEGY_IO = _field("lightning.pytorch.strategies:Strategy._checkpoint_io", _JOINING)
LIGHTNING_RESULTS = _field("lightning.pytorch.loops:_TrainingEpochLoop._results", _JOINING, spare=[])
HUGGING_FACE_EPOCH = Name("transformers.trainer:Trainer._run_epoch", "beginning the next epoch", optional=True)
LIGHTNING_SAVED_AT = _field("lightning.pytorch.callbacks:ModelCheckpoint._last_global_step_saved", "saving", spare=0)
TRAINER_BATCH_SIZE = _field("transformers:Trainer._train_batch_size", _JOINING, spare=None)
RICH_REDIRECT = Name("rich.live:Live._enable_redirect_io", "logs beside a progress bar", optional=True)

# Function modes, and real GPUs.
HAS_MODES = Name("torch._C:_is_torch_function_mode_enabled", "reading tensors past function modes", spare=bool)
WITHOUT_MODES = Name("torch._C:DisableTorchFunction", "reading tensors past function modes", spare=nullcontext)
MODE_STACK = Name("torch.overrides:_get_current_function_mode_stack", "following tensors onto GPUs", spare=list)
CUDA_START = Name("torch.cuda:_lazy_init", "hearing that the code uses CUDA")  # C++ calls it too
EXCHANGE_DEVICE = Name("torch.cuda:_maybe_exchange_device", "giving a rank its GPU", spare=int)
IN_BAD_FORK = Name("torch.cuda:_is_in_bad_fork", "telling whether an import has started CUDA", spare=bool)
RAW_STREAM = Name("torch._C:_cuda_getCurrentRawStream", "following NCCL's queue", optional=True)
FOREACH_NORM = Name("torch:_foreach_norm", "reading gradients on a GPU")
FIND_BUILTIN = Name("torch.jit._builtins:_find_builtin", "TorchScript", optional=True)
REGISTER_BUILTIN = Name("torch.jit._builtins:_register_builtin", "TorchScript", optional=True)

# Pretend GPUs.
PRETENDING = "pretend GPUs"
CHOOSE_DEVICE = Name("torch.cuda:_exchange_device", PRETENDING)
DEVICE_INDEX = Name("torch.cuda:_get_device_index", PRETENDING)
CUDA_HAS_STARTED = Name("torch.cuda:_initialized", PRETENDING)
ACCELERATOR = Name("torch._C:_get_accelerator", PRETENDING)
CLEAR_WORKSPACES = Name("torch._C:_cuda_clearCublasWorkspaces", PRETENDING, optional=True)  # in CUDA builds
IDLE_WITHOUT_CUDA = tuple(  # users' code calls these
    Name(f"torch.cuda{path}", PRETENDING, optional=True)
    for path in (
        ":_sleep",
        ".memory:_record_memory_history",
        ".memory:_dump_snapshot",
        ".memory:_set_allocator_settings",
    )
)
PACK_SEQUENCES = Name("torch:_pack_padded_sequence", PRETENDING)
PAD_SEQUENCES = Name("torch:_pad_packed_sequence", PRETENDING)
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
START_COALESCING = Name("torch.distributed:ProcessGroup._start_coalescing", PRETENDING)
END_COALESCING = Name("torch.distributed:ProcessGroup._end_coalescing", PRETENDING)
DEEPSPEED_BUILD = Name("deepspeed.ops.op_builder.builder:OpBuilder.load", PRETENDING, optional=True)
VARLEN_ATTENTION = Name("torch.nn.attention.varlen:varlen_attn", PRETENDING, optional=True)
FLEX_ATTENTION = Name("torch.nn.attention.flex_attention:flex_attention", PRETENDING)
TORCHTITAN_CAPTURE = Name("torchtitan.distributed.cudagraph:wrap_with_cuda_graph", PRETENDING, optional=True)  # 0.3
TORCHTITAN_MAY_CAPTURE = Name("torchtitan.distributed.cuda_graph:cuda_graphs_supported", PRETENDING, optional=True)
TRANSFORMERS_ATTENTION = Name(
    "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation", PRETENDING, optional=True
)
SCATTER = Name("torch.nn.parallel.scatter_gather:Scatter", PRETENDING)
GATHER = Name("torch.nn.parallel.scatter_gather:Gather", PRETENDING)
REPLICATE_TENSORS = Name("torch.nn.parallel.replicate:_broadcast_coalesced_reshape", PRETENDING)

# DataParallel.
_REHEARSING = "watching DataParallel"
IS_REPLICA = _field("torch.nn:Module._is_replica", _REHEARSING)
REPLICA_PARAMETERS = _field("torch.nn:Module._former_parameters", _REHEARSING)
FLAT_WEIGHTS = tuple(_field(f"torch.nn:RNNBase._flat_weight{end}", _REHEARSING) for end in ("s", "_refs", "s_names"))
MODULE_WRAPPED_CALL = Name("torch.nn:Module._wrapped_call_impl", "short tracebacks", optional=True)
COMPILED_MODULE = _field("torch._dynamo:OptimizedModule._orig_mod", _REHEARSING)
COMPILED_FUNCTION = _field("types:FunctionType._torchdynamo_orig_callable", _REHEARSING)
LIGHTNING_DEVICE = _field("lightning.pytorch:LightningModule._device", _REHEARSING)
LIGHTNING_TRAINER = _field("lightning.pytorch:LightningModule._trainer", _REHEARSING)

# Estimates.
_SIZING = "estimates"
PUSH_DISPATCH_MODE = Name("torch._C:_push_on_torch_dispatch_stack", _SIZING)
POP_DISPATCH_MODE = Name("torch._C:_pop_torch_dispatch_stack", _SIZING)
MOVE = Name("torch:ops.aten._to_copy", _SIZING)
DISPATCH_MODE_OF = Name("torch._C:_get_dispatch_mode", _SIZING)
FAKE_MODE = Name("torch._C:_TorchDispatchModeKey.FAKE", _SIZING)
WITHOUT_DISPATCH = Name("torch._C:_DisableTorchDispatch", _SIZING)
HAS_OWN_KERNEL = Name("torch._C:_dispatch_has_kernel_for_dispatch_key", _SIZING)
RUN_KERNEL = _field("torch._ops:OpOverload._op_dk", _SIZING)
AUTOGRAD_NODE = Name("torch._C:_current_autograd_node", _SIZING)
NONZERO_TAKES_ALL = Name(
    "torch.fx.experimental._config:meta_nonzero_assume_all_nonzero", _SIZING, spare=None, optional=True
)
FAKE_BACKEND = Name("torch.testing._internal.distributed.fake_pg:FakeProcessGroup", _SIZING)  # its import registers it
FSDP1_STATE_KEYS = Name("torch.distributed.fsdp._optim_utils:_map_param_key_to_optim_keys", _SIZING)
FSDP1_GATHER_STATE_INFO = Name("torch.distributed.fsdp._optim_utils:_allgather_state_info", _SIZING)
ATTENTION_ORDER = Name("torch._C:_get_sdp_priority_order", _SIZING)
CHECK_SAVE_PLANS = Name("torch.distributed.checkpoint.default_planner:_validate_global_plan", _SIZING)
SHARE_OUT_SAVES = Name("torch.distributed.checkpoint.default_planner:dedup_save_plans", _SIZING)
TRUNCATED_NORMAL = Name("torch.nn.init:_no_grad_trunc_normal_", _SIZING)
READ_RECORD = Name("torch._C:PyTorchFileReader.get_storage_from_record", _SIZING)
WRITE_RECORD = Name("torch._C:PyTorchFileWriter.write_record", _SIZING)
HUB_DOWNLOAD = Name("huggingface_hub.file_download:_hf_hub_download_to_cache_dir", "leaving weights on the Hub")
HUB_SNAPSHOT = Name("huggingface_hub._snapshot_download:snapshot_download", "leaving weights on the Hub")

# Live ranks.
TENSOR_VERSION = Name("torch:Tensor._version", "seeing that a large tensor has changed", spare=0)
AUTORELOADER = Name(
    "IPython.extensions.autoreload:AutoreloadMagics._reloader", "following autoreload", spare=None, on_instances=True
)

# Clients of remote services.
_DIVERTING = "diverting remote writes"
MAKE_FILE_SYSTEM = Name("fsspec.spec:_Cached.__call__", _DIVERTING)
AWS_CALL = Name("botocore.client:BaseClient._make_api_call", _DIVERTING)
AWS_ASYNC_CALL = Name("aiobotocore.client:AioBaseClient._make_api_call", _DIVERTING)
AWS_USES_CRT = Name("boto3.s3.transfer:_should_use_crt", optional=True)
HUB_COMMITS_WITH_XET = Name("huggingface_hub._commit_api:is_xet_available", optional=True)
HUB_UPLOADS_WITH_XET = Name("huggingface_hub.hf_api:is_xet_available", optional=True)
HUB_FILES_FOLDER = Name("huggingface_hub.file_download:repo_folder_name", _DIVERTING)
HUB_SNAPSHOTS_FOLDER = Name("huggingface_hub._snapshot_download:repo_folder_name", _DIVERTING)
HUB_CHANGE_BUCKET = Name("huggingface_hub.hf_api:HfApi._batch_bucket_files", optional=True)
XET_UPLOAD = Name("hf_xet:XetSession.new_upload_commit", optional=True)
MLFLOW_TRACKING_STORE = Name("mlflow.tracking._tracking_service.registry:TrackingStoreRegistry.get_store", _DIVERTING)
MLFLOW_REGISTRY = Name("mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry.get_store", _DIVERTING)
MLFLOW_ARTIFACTS = Name(
    "mlflow.store.artifact.artifact_repository_registry:ArtifactRepositoryRegistry.get_artifact_repository", _DIVERTING
)
MLFLOW_ARTIFACTS_OF_A_RUN = Name(
    "mlflow.tracking._tracking_service.client:TrackingServiceClient._get_artifact_repo", _DIVERTING
)
MLFLOW_CREATE_EXPERIMENT = Name("mlflow.store.tracking.file_store:FileStore._create_experiment_with_id", _DIVERTING)
TRACKIO_REQUEST = Name("trackio.remote_client:RemoteClient.predict", _DIVERTING)
TRACKIO_WEBHOOK = Name("trackio.run:send_webhook", optional=True)
WANDB_API_REQUEST = Name("wandb.sdk.lib.service.service_connection:ServiceConnection.api_request", optional=True)


def every() -> list[Name]:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in globals().values())
    return [name for entry in entries for name in entry if isinstance(name, Name)]
