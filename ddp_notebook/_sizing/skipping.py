"""The dispatch mode that every operator passes. It computes on small tensors, and only gives large ones their shape."""

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ddp_notebook._internals import names, patching, torch_cuda, torch_dispatch, torch_modules, torch_sharding
from ddp_notebook._pretend_gpus.operations import tensors_in, with_tensors
from ddp_notebook._sizing import hollow, origins, scratch, shapes
from ddp_notebook._sizing.hollow import Unfollowed
from ddp_notebook._sizing.shapes import Form, Prediction
from ddp_notebook._sizing.trace import Allocation, MemoryTrace, at

_PICKS = ("topk", "argmax", "argmin", "max", "min", "sort", "multinomial")  # their integers are indices
_MOST_READS = 20_000  # at one line in one step
_MOST_COMPUTED = 2**28  # bytes, for an operator that has no other way to give its shape
_DENSE = (None, torch.strided)
_STATE = ("parameters", "gradients", "optimizer")
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")


class Treatment(enum.Enum):
    PASS = enum.auto()  # it touches no content
    RESIZE = enum.auto()
    DECOMPOSE = enum.auto()  # under inference_mode, which lets composite operators through
    ENTER = enum.auto()  # its own kernel runs, and we see what that calls
    READ = enum.auto()  # it gives Python a number
    COMPUTE = enum.auto()


class OperatorCall(NamedTuple):
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    key: Hashable
    tensors: list[torch.Tensor]
    held: list[Allocation]  # one for each of `tensors`


class SkippingMode(names.DISPATCH_MODE.value):  # type: ignore[misc,name-defined]
    supports_higher_order_operators = True

    def __init__(self, trace: MemoryTrace, capability: int) -> None:
        super().__init__()
        self._trace, self._capability = trace, capability

    def enter_every_thread(self) -> None:
        """For the rest of the process's life."""

        def thread(original: Callable[..., None], *args: object) -> None:
            with torch_dispatch.inside(self):
                original(*args)

        patching.wrap(names.THREAD_BODY, thread)
        patching.wrap((torch.UntypedStorage, "resize_"), self._on_resize)
        for way in ("tolist", "numpy"):  # they read memory past every operator
            patching.wrap((torch.Tensor, way), self._on_export)
        names.NONZERO_TAKES_ALL.put(names.NONZERO_TAKES_ALL.owner, True)
        torch_dispatch.enter(self)
        torch_modules.own_dispatch_modes = 1

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled on pretend GPUs, so torch need not wrap our method."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_dispatch.is_faking():  # as DTensor does, to learn shapes
            return operator(*args, **kwargs)
        if any(map(_dispatches_itself, types)):  # a DTensor comes back with its shard
            if not _is_shard_by_shard(operator, args):
                return NotImplemented
            with torch_cuda.without_modes():
                args = with_tensors(args, torch_sharding.local)
        with torch_cuda.without_modes():
            treatment = _treatment(operator)
            if treatment is Treatment.PASS:
                if operator is torch.ops.aten.detach.default and self._is_for_a_weight():
                    self._label_gradient(args[0])
                return operator(*args, **kwargs)
            if treatment in (Treatment.DECOMPOSE, Treatment.ENTER):
                with torch_dispatch.inside(self):
                    return torch_dispatch.run_composite(operator, args, kwargs)
            return self._on_tensors(operator, treatment, args, kwargs)

    def _on_tensors(self, operator: Any, treatment: Treatment, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        key = operator, shapes.key_of(args, tensors), shapes.key_of(list(kwargs.items()), tensors)
        device = kwargs.get("device") or (tensors[0].device if tensors else None)
        if device is not None and device.type == "meta":
            return operator(*args, **kwargs)
        held = [self._held(tensor) for tensor in tensors]
        call = OperatorCall(operator, args, kwargs, key, tensors, held)
        if any(tensor.layout != torch.strided for tensor in tensors) or kwargs.get("layout") not in _DENSE:
            if any(each.is_hollow for each in held):
                raise Unfollowed("it uses a large sparse tensor, whose size depends on its values")
            return operator(*args, **kwargs)
        if treatment is Treatment.READ:
            return self._read(call)
        if treatment is Treatment.RESIZE:
            return self._resize(call)
        return self._compute(call)

    def _compute(self, call: OperatorCall) -> Any:
        operator, is_hollow = call.operator, any(each.is_hollow for each in call.held)
        if torch.Tag.dynamic_output_shape in operator.tags:
            call = self._with_shapes_assumed(call)
            operator = call.operator
        if operator is torch.ops.aten.add_.Tensor and self._is_for_a_weight():
            call.held[-1].become("other")  # it is added to an earlier gradient
        written = _written(call)
        try:
            prediction = shapes.predict(operator, call.key, call.args, call.kwargs)
        except Exception as error:  # whatever a meta kernel raises
            return self._without_a_prediction(call, error) if is_hollow else self._for_real(call, written)
        if prediction.is_view and operator.namespace == "aten" and not written:  # others' may also copy
            return operator(*call.args, **call.kwargs)
        self._count(call, prediction.operations)
        is_made_up = any(each.is_made_up for each in call.held)
        if _takes_only_a_shape(operator) and not prediction.is_large:
            return self._for_real(call, written, is_exact=True)
        must_skip = is_hollow or (prediction.is_large and not _casts_integers(call)) or not _runs_here(operator)
        must_skip = must_skip or any(hollow.is_large(each.dtype, each.numel()) for each in written)
        if not must_skip and not (is_made_up and _picks(call)):
            try:
                return self._for_real(call, written)
            except (RuntimeError, IndexError):
                if not is_made_up:
                    raise
        return self._skip(call, prediction, written)

    def _for_real(self, call: OperatorCall, written: list[torch.Tensor], *, is_exact: bool = False) -> Any:
        result = call.operator(*call.args, **call.kwargs)
        is_made_up = not is_exact and any(each.is_made_up for each in call.held)
        given = set(map(id, call.held))
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and id(made := self._trace.of(tensor.untyped_storage())) not in given:
                self._describe(made, tensor, call).is_made_up = is_made_up
        for tensor in written if is_made_up else ():
            self._held(tensor).is_made_up = True
        for tensor in tensors_in([result, written]) if is_made_up else ():
            if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.is_contiguous():
                tensor.nan_to_num_(1, 1, 1)  # or the code would take our values for a run that has diverged
        return result

    def _skip(self, call: OperatorCall, prediction: Prediction, written: list[torch.Tensor]) -> Any:
        for form in prediction.resized:
            assert form.argument is not None
            self._reshape(call.tensors[form.argument], form)
        if call.operator.namespace not in ("aten", "fsdp"):
            self._trace.assume(
                f"Of {call.operator.namespace}'s own kernels, only the results were counted, and neither their "
                "temporaries nor their arithmetic."
            )
        fill = True
        if any(each.dtype == torch.bool for each in call.tensors) or _gives_booleans(prediction):
            fill = shapes.fill_of(call.operator, call.key, call.args, call.kwargs, lambda t: self._held(t).fill)
        for tensor in written:
            held = self._held(tensor)
            if not (held.is_hollow or held.is_made_up or hollow.is_large(tensor.dtype, tensor.numel())):
                tensor.fill_(fill)
            held.is_made_up = True
            self._note_terms(held, tensor, call)
        result = shapes.with_forms(prediction.result, functools.partial(self._make, call, fill))
        if (sizes := scratch.temporaries(call.operator, call.tensors)) and call.held[0].is_gpus():
            self._trace.add_temporaries(sizes, like=self._held(next(tensors_in(result))))
        return result

    def _make(self, call: OperatorCall, fill: bool, form: Form) -> torch.Tensor:
        if form.argument is not None:
            return call.tensors[form.argument]
        if form.base is not None:
            base = call.tensors[form.base]
            offset = int(base.storage_offset()) * base.element_size() // form.dtype.itemsize + form.offset
            return hollow.tensor_on(base.untyped_storage(), form.dtype, form.shape, form.strides, offset)
        are_indices = form.dtype == torch.int64 and _picks(call)
        is_hollow = form.size > form.dtype.itemsize * (hollow.MOST_WHOLES if are_indices else hollow.MOST_FRACTIONS)
        if is_hollow:
            tensor = hollow.tensor_on(hollow.storage(form.size), form.dtype, form.shape, form.strides)
        else:
            tensor = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="cpu")
            memory = tensor.as_strided([tensor.untyped_storage().nbytes() // form.dtype.itemsize], [1])
            memory.copy_(_spread(call, len(memory))) if are_indices else memory.fill_(fill)
        made = self._describe(self._trace.add(tensor.untyped_storage()), tensor, call)
        made.is_hollow, made.is_made_up, made.fill = is_hollow, True, fill or form.dtype != torch.bool
        return tensor

    def _describe(self, made: Allocation, tensor: torch.Tensor, call: OperatorCall) -> Allocation:
        caller, held = origins.caller(), call.held
        is_moved = call.operator.overloadpacket is names.MOVE.value and not held[0].is_gpus()
        made.place, made.is_float32 = caller.place, tensor.dtype == torch.float32
        made.is_on_gpu = any(each.is_gpus() for each in held) if held else caller.chose_a_gpu
        made.is_from_weights = bool(held) and all(each.is_from_weights or each.part in _STATE for each in held)
        made.is_wrappers = caller.is_wrapper
        made.is_bucket = not held and caller.module == torch.nn.parallel.DistributedDataParallel.__module__
        is_from_data = made.moment not in ("setup", "step") and not made.is_from_weights and not caller.is_wrapper
        if is_moved and held[0].part == "parameters":
            made.part = "parameters"
        elif is_from_data or any(each.part == "activations" for each in held):
            made.part = "activations"
        self._note_terms(made, tensor, call)
        return made

    def _note_terms(self, made: Allocation, tensor: torch.Tensor, call: OperatorCall) -> None:
        is_joined = call.operator is torch.ops.aten.cat.default  # as FSDP1's flat gradient is
        if made.moment == "backward" and (is_joined or _keeps_elements(call.operator)):
            given = zip(call.held, call.tensors, strict=True)
            made.terms += tuple(
                held for held, each in given if held is not made and (is_joined or each.numel() == tensor.numel())
            )

    def _held(self, tensor: torch.Tensor) -> Allocation:
        if tensor.layout != torch.strided:
            return Allocation(0, 0, "setup", 0, 0)
        held = self._trace.of(tensor.untyped_storage())
        if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
            held.part = "parameters"
        return held

    def _is_for_a_weight(self) -> bool:
        """Inputs are leaves too, as under reentrant checkpointing."""
        if (leaf := torch_dispatch.accumulating_leaf()) is None:
            return False
        return isinstance(leaf, torch.nn.Parameter) or self._held(leaf).part != "activations"

    def _label_gradient(self, tensor: torch.Tensor) -> None:
        if (held := self._held(tensor)).part != "parameters":
            held.become("gradients")

    def _count(self, call: OperatorCall, operations: int) -> None:
        if operations and any(each.is_gpus() for each in call.held):
            is_convolution = "conv" in call.operator.name()
            allows_tf32 = torch_dispatch.allows_tf32(is_convolution=is_convolution)
            is_short = call.tensors[0].element_size() < 4
            precision = "float16" if is_short else "tf32" if allows_tf32 else "float32"
            self._trace.steps[-1].operations[precision] += operations
            if size := scratch.workspace(call.operator, self._capability):
                self._trace.add_workspace(size)

    def _with_shapes_assumed(self, call: OperatorCall) -> OperatorCall:
        """A mask becomes indices, so that only `nonzero` has to assume anything."""
        operator, args = call.operator, call.args
        if operator is torch.ops.aten.masked_select.default:
            source, mask = torch.broadcast_tensors(*args)
            operator, args = torch.ops.aten.index.Tensor, (source, [mask])
        if operator is torch.ops.aten.index.Tensor:
            with torch_dispatch.inside(self):
                each = (i.nonzero().unbind(1) if _is_mask(i) and i.dim() else [i] for i in args[1])
                args = args[0], [index for indices in each for index in indices]
            tensors: list[torch.Tensor] = []
            key = operator, shapes.key_of(args, tensors)
            return OperatorCall(operator, args, {}, key, tensors, list(map(self._held, tensors)))
        if operator is torch.ops.aten.nonzero.default and not call.held[0].is_hollow:  # its result may still be large
            size, operator = int(torch.count_nonzero(args[0])), torch.ops.aten.nonzero_static.default
            call = call._replace(operator=operator, kwargs={"size": size}, key=(call.key, size))
        if any(each.is_made_up for each in call.held):
            where = at(origins.caller().place)
            self._trace.doubt = self._trace.doubt or f"the size of a tensor{where} depends on made-up values"
            self._trace.assume(
                f"Sizes{where} depend on values. Choices such as topk's were spread evenly, and a large mask was taken "
                "to select everything."
            )
        return call

    def _without_a_prediction(self, call: OperatorCall, error: Exception) -> Any:
        """The meta kernel is missing, or wants values, or has found the user's error."""
        operator, is_dynamic = call.operator, torch.Tag.dynamic_output_shape in call.operator.tags
        has_integers = any(not each.is_floating_point() for each in call.tensors)
        if torch_dispatch.is_composite(operator) and (has_integers or isinstance(error, NotImplementedError)):
            with torch_dispatch.inside(self):
                return torch_dispatch.run_composite(operator, call.args, call.kwargs)
        if not (is_dynamic or isinstance(error, NotImplementedError) or operator.namespace != "aten"):
            raise error
        hollows = [tensor for tensor, held in zip(call.tensors, call.held, strict=True) if held.is_hollow]
        has_its_sizes = not is_dynamic or (has_integers and all(each.is_floating_point() for each in hollows))
        if has_its_sizes and _runs_here(operator) and sum(each.nbytes for each in hollows) <= _MOST_COMPUTED:
            with contextlib.suppress(RuntimeError):  # on the zeros that their pages hold
                return self._for_real(call, _written(call))
        raise Unfollowed(f"torch cannot tell what {operator.name()} gives without computing it") from None

    def _read(self, call: OperatorCall) -> Any:
        self._note_read(call.held)
        if not any(each.is_hollow for each in call.held):
            return call.operator(*call.args, **call.kwargs)
        if len(call.tensors) > 1:  # it compares them
            return call.tensors[0].shape == call.tensors[1].shape
        return torch.full([], call.held[0].fill, dtype=call.tensors[0].dtype).item()

    def _on_export(self, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch_cuda.has_modes():
            self._note_read([self._held(tensor)])
        return original(tensor, *args, **kwargs)

    def _note_read(self, held: list[Allocation]) -> None:
        caller, reader, trace = origins.caller(), origins.reader(), self._trace
        if reader and any(each.is_gpus() for each in held):
            trace.steps[-1].waits[reader] += 1
        is_made_up = any(each.is_made_up for each in held)
        if is_made_up and trace.steps[-1].waits[reader] > _MOST_READS:
            raise Unfollowed(f"it keeps reading a made-up value{at(caller.place)}, as if waiting for another")
        is_torchs_own = caller.module.startswith("torch.") and caller.module not in origins.READERS
        if not trace.doubt and not is_torchs_own and is_made_up:
            trace.doubt = f"it has read a made-up value{at(caller.place)}"

    def _resize(self, call: OperatorCall) -> torch.Tensor:
        prediction = shapes.predict(call.operator, call.key, call.args, call.kwargs)
        for form in prediction.resized:
            self._reshape(call.tensors[0], form)
        return call.tensors[0]

    def _reshape(self, tensor: torch.Tensor, form: Form) -> None:
        memory, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        if (needed := (offset + form.shape.numel()) * form.dtype.itemsize) > memory.nbytes():
            self._set_size(memory, needed, is_hollow=hollow.is_large(form.dtype, form.shape.numel()))
        tensor.set_(memory, offset, form.shape, form.strides)

    def _on_resize(self, original: Callable[..., Any], memory: torch.UntypedStorage, size: int) -> Any:
        """FSDP frees gathered weights so, and gives them room again."""
        if memory.device.type != "cpu" or size == memory.nbytes():
            return original(memory, size)
        with torch_dispatch.without_modes(), torch_cuda.without_modes():
            is_gathered = not memory.nbytes() and origins.caller().is_wrapper
            made = self._set_size(memory, size, is_hollow=size > hollow.MOST_WHOLES and not memory.nbytes())
        made.part = "parameters" if is_gathered else made.part
        return memory

    def _set_size(self, memory: torch.UntypedStorage, size: int, *, is_hollow: bool) -> Allocation:
        is_hollow = is_hollow or self._trace.of(memory).is_hollow
        (hollow.resize if is_hollow else hollow.resize_with_content)(memory, size)
        made = self._trace.resized(memory)
        made.is_hollow, made.is_made_up, made.place = is_hollow, made.is_made_up or is_hollow, origins.caller().place
        return made


@functools.cache
def _treatment(operator: Any) -> Treatment:
    if not hasattr(operator, "overloadpacket"):
        raise Unfollowed(f"it uses {operator}, which only a compiler can run on a GPU")
    name, schema = operator.overloadpacket.__name__, names.OPERATOR_SCHEMA.of(operator)
    if operator.namespace in _COLLECTIVES and torch_dispatch.is_composite(operator):
        return Treatment.ENTER
    if operator.namespace in ("c10d", "profiler", "prim", *_COLLECTIVES) or name in ("set_", "record_stream"):
        return Treatment.PASS
    if torch_dispatch.is_implicit(operator):
        return Treatment.DECOMPOSE
    if name in ("resize_", "resize_as_"):
        return Treatment.RESIZE
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return Treatment.PASS
    if torch.Tag.data_dependent_output in operator.tags:
        return Treatment.READ
    gives_tensors = any("Tensor" in str(each.type) for each in schema.returns)
    return Treatment.PASS if schema.returns and not gives_tensors else Treatment.COMPUTE


def _is_shard_by_shard(operator: Any, args: Any) -> bool:
    """For an optimizer's updates. DTensor would plan each of them anew in every step, which takes seconds."""
    name = operator.overloadpacket.__name__
    if not (name.startswith("_foreach_") and name.endswith("_")) or any(isinstance(arg, torch.Tensor) for arg in args):
        return False
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]
    with torch_cuda.without_modes():
        layouts = [[torch_sharding.is_distributed(t) and (t.placements, t.shape) for t in each] for each in lists]
    return all(layouts[0]) and layouts.count(layouts[0]) == len(layouts)


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@functools.cache
def _takes_only_a_shape(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return bool(operator.namespace == "aten" and (name.endswith("_like") or name.startswith("new_")))


@functools.cache
def _keeps_elements(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or operator.overloadpacket is names.MOVE.value


@functools.cache
def _runs_here(operator: Any) -> bool:
    return torch_cuda.has_cpu_kernel(operator)


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Its first, or its `out`. Others are flags and counts, as whether a gradient overflowed, and keep their values."""
    arguments = enumerate(names.OPERATOR_SCHEMA.of(operator).arguments)
    written = [(number, each) for number, each in arguments if each.alias_info and each.alias_info.is_write]
    return [(number, each.name) for number, each in written if each.kwarg_only or number == written[0][0]]


def _written(call: OperatorCall) -> list[torch.Tensor]:
    places = _written_arguments(call.operator)
    values = [call.args[number] if number < len(call.args) else call.kwargs.get(name) for number, name in places]
    return list(tensors_in(values)) if values else []


def _gives_booleans(prediction: Prediction) -> bool:
    return isinstance(prediction.result, Form) and prediction.result.dtype == torch.bool


def _casts_integers(call: OperatorCall) -> bool:
    """They are still data, as when a router counts its choices with `histc`."""
    if call.operator.overloadpacket is not names.MOVE.value:
        return False
    return call.tensors[0].dtype == torch.int64 and not hollow.is_large(torch.int64, call.tensors[0].numel())


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _picks(call: OperatorCall) -> bool:
    """Among floating-point values, as a router does among experts."""
    return call.operator.overloadpacket.__name__ in _PICKS and call.tensors[0].is_floating_point()


def _spread(call: OperatorCall, number: int) -> torch.Tensor:
    """Evenly, from the middle. The token that would end a generated text is near one end of the vocabulary."""
    source, dimension = call.tensors[0], shapes.argument(call.operator, call.args, call.kwargs, "dim", -1)
    choices = source.numel() if dimension is None or not source.dim() else source.size(dimension)
    return (torch.arange(number) + choices // 2) % choices
