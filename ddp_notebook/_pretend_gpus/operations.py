"""What torch's operations do with devices: which they accept together, and where their results lie."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddp_notebook._internals import names

Place = int | None  # a GPU's index; None for the CPU


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
MOVES = _names("to cuda cpu type type_as as_tensor asarray tensor")
FACTORIES = _names(
    "arange linspace logspace zeros ones empty full rand randn randint randperm eye empty_strided "
    "empty_permuted scalar_tensor range tril_indices triu_indices hann_window hamming_window blackman_window "
    "bartlett_window kaiser_window fft_fftfreq fft_rfftfreq frombuffer"
)
FROM_DATA = _names("tensor as_tensor asarray")
READS_NO_DEVICE = _names(
    "untyped_storage dim size numel stride element_size data_ptr is_contiguous is_floating_point is_complex item "
    "tolist __len__ __bool__ __hash__ __int__ __float__ __index__ requires_grad_ register_hook zero_ copy_ "
    "get:shape get:ndim get:dtype get:layout get:requires_grad get:is_leaf get:is_sparse get:is_meta get:is_nested "
    "get:grad_fn get:_version set:data set:grad set:requires_grad __reduce_ex__"
)
AUTOCAST_TO_FLOAT32 = _names(
    "acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow __pow__ __rpow__ __rdiv__ "
    "__rtruediv__ softplus layer_norm rms_norm group_norm norm normalize linalg_vector_norm cosine_similarity dist "
    "pdist cdist renorm logsumexp softmax softmin log_softmax sum prod cumsum cumprod interpolate"
)
_DRAWS = re.compile(
    r"rand\w*|\w*dropout\w*|\w*(normal|uniform)_?|normal_like|(bernoulli|exponential|geometric|cauchy|rrelu)_?|poisson"
    r"|multinomial|binomial|gumbel_softmax|scaled_dot_product_attention|multi_head_attention_forward|lstm|gru|rnn_\w+"
    r"|_standard_gamma|_sample_dirichlet|fractional_max_pool\w+|__call__"
)
SECOND_RESULT_ON_CPU = frozenset({names.PACK_SEQUENCES.attribute, names.PAD_SEQUENCES.attribute})
# These read an argument's shape or values on the host, or copy between devices by design.
_ANY_MIX = (
    MOVES
    | FACTORIES
    | SECOND_RESULT_ON_CPU
    | _names(
        "copy_ set:data set:grad expand_as view_as reshape_as resize_as_ is_same_size is_set_to result_type new "
        "broadcast_tensors _has_compatible_shallow_copy_type _parse_to backward grad ctc_loss tensor_split split "
        "narrow view reshape expand repeat __call__ _cudnn_rnn_flatten_weight module_load set_ __deepcopy__ "
        "__setstate__ interpolate pad unflatten split_with_sizes broadcast_to tile roll chunk sparse_coo_tensor "
        "sparse_csr_tensor"
    )
)
_TAKE_CPU_BATCH_SIZES = _names("lstm gru rnn_tanh rnn_relu")
_REFUSE_CPU_SCALARS = _names("cat concat concatenate stack hstack vstack dstack")
_TAKE_ANY_SCALAR = _names("fill_ masked_fill masked_fill_ index_fill index_fill_")
_IN_PLACE_OPERATORS = _names("__iadd__ __isub__ __imul__ __itruediv__ __ifloordiv__ __ipow__ __iand__ __ior__")


def describe(place: Place) -> str:
    return "the CPU" if place is None else f"cuda:{place}"


def name_of(function: Any) -> str:
    """`add`, or `get:device` and `set:data` for properties."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"{name.strip('_')}:{getattr(function.__self__, '__name__', '')}"
    return name


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from tensors_in(item)


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(with_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    return value


def writes_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def draws(name: str) -> bool:
    """Whether the operation may draw random numbers. `__call__` is a script's."""
    return bool(_DRAWS.fullmatch(name))


def follows_its_first(name: str) -> bool:
    """Whether the result is on the first argument's device, wherever the others are."""
    is_shaped_by_another = name.endswith(("_like", "_as")) or name in ("__getitem__", "__deepcopy__")
    return is_shaped_by_another or name.startswith(("new", "get:", "_foreach_"))


def is_public(function: Any, name: str) -> bool:
    """Whether it is one of torch's documented operations, whose rules are known. Collectives have their own."""
    module = getattr(function, "__module__", None) or "torch"
    is_torchs = module.partition(".")[0] == "torch" and not module.startswith("torch.distributed")
    return is_torchs and (not name.startswith("_") or name.endswith("__") or name in SECOND_RESULT_ON_CPU)


def must_share_a_device(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], place: Callable[[torch.Tensor], Place]
) -> list[torch.Tensor]:
    """The arguments that CUDA requires to be on one device."""
    if name in _ANY_MIX or name.startswith("new_") or name.endswith("_like"):
        return []
    if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
        return _indexing(args, place)
    tensors = list(tensors_in((args, kwargs)))
    if name in _TAKE_CPU_BATCH_SIZES:
        return [tensor for tensor in tensors if tensor.is_floating_point()]
    if name in _REFUSE_CPU_SCALARS:
        return tensors
    written = tensors[0] if tensors and writes_in_place(name) else None
    return [
        tensor
        for tensor in tensors
        if tensor is written or tensor.dim() or not (place(tensor) is None or name in _TAKE_ANY_SCALAR)
    ]


def _indexing(args: tuple[Any, ...], place: Callable[[torch.Tensor], Place]) -> list[torch.Tensor]:
    """Indices may be on the CPU. A plain slice takes values from anywhere; one made by indices does not."""
    indexed, index, *value = args
    indices = [tensor for tensor in tensors_in(index) if tensor.dim()]
    if not indices:
        return []
    written = [tensor for tensor in tensors_in(value) if tensor.dim()]
    return [indexed, *(tensor for tensor in indices if place(tensor) is not None), *written]
