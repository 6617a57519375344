"""Objects that cannot be serialized at all, mostly because they stand for something in this process."""

import collections.abc
import io
import re
import types
import weakref
from typing import Any, NamedTuple

from ddp_notebook._check.advice import hooks
from ddp_notebook._check.advice.case import IN_THE_RANK, Advice, Case, listing, titled
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._findings import a


class _Nature(NamedTuple):
    noun: str
    remedy: str = "Create it inside the rank, and send the object without it"
    value: str = ""  # what to store instead, if anything will do; {} is the object


_BY_CLASS = {
    ("threading", "Thread"): _Nature("a thread", "Start it inside the rank"),
    ("threading", "local"): _Nature("thread-local storage"),
    ("concurrent.futures", "Executor"): _Nature("a pool of workers", "Start it inside the rank"),
    ("multiprocessing.pool", "Pool"): _Nature("a pool of workers", "Start it inside the rank"),
    ("multiprocessing.process", "BaseProcess"): _Nature("a process", "Start it inside the rank"),
    ("subprocess", "Popen"): _Nature("a process", "Start it inside the rank"),
    ("queue", "Queue"): _Nature(
        "a queue between threads", "Create it in the rank; between processes, use multiprocessing's"
    ),
    ("socket", "socket"): _Nature("a socket", "Connect inside the rank"),
    ("mmap", "mmap"): _Nature("a memory map", "Keep the path, and map it inside the rank"),
    ("sqlite3", "Connection"): _Nature("a database connection", "Keep the address, and connect inside the rank"),
    ("sqlite3", "Cursor"): _Nature("a database cursor", "Keep the address, and connect inside the rank"),
    ("logging", "Handler"): _Nature(
        "a log handler", "Add it to the logger inside the rank; a logger itself travels by name"
    ),
    ("loguru._logger", "Logger"): _Nature(
        "a loguru logger",
        "Do not store it: write `from loguru import logger` where it is used, as each rank has its own",
    ),
    ("argparse", "ArgumentParser"): _Nature("an argument parser", "Send what parse_args() returned"),
    ("h5py", "HLObject"): _Nature("an open HDF5 object", "Keep the path, and open it on first use in the rank"),
    ("cProfile", "Profile"): _Nature("a profiler", "Create it inside the rank, or try %ddp_trial --profile"),
    ("torch.distributed", "ProcessGroup"): _Nature("a process group", "Set it once the copy is in its rank"),
    ("torch.utils.hooks", "RemovableHandle"): _Nature("a hook's handle"),
}
_LOCKS = ("lock", "RLock", "Condition", "Event", "Semaphore", "BoundedSemaphore", "Barrier")
_VIEWS = (collections.abc.KeysView, collections.abc.ValuesView, collections.abc.ItemsView)


def _nature(obj: Any) -> _Nature | None:
    kind = type(obj)
    if kind.__name__ in _LOCKS and definitions.package_of(kind) in ("_thread", "threading"):
        return _Nature("a lock")
    if issubclass(kind, io.IOBase):
        return _Nature("an open file", "Keep the path, and open it inside the rank")
    return next((nature for where, nature in _BY_CLASS.items() if anatomy.is_from(obj, *where)), None)


def _stateless(obj: Any) -> tuple[str, _Nature] | None:
    """Why, and what to store instead, for things that are no resource and have a plain equivalent."""
    kind = type(obj)
    if issubclass(kind, _VIEWS):
        return "It is a live view of a dictionary, though it prints like a list.", _Nature(
            "", "Store a list", "list({})"
        )
    if kind is types.MappingProxyType:
        return "It is a read-only view of a dictionary.", _Nature("", "Store a dictionary", "dict({})")
    if kind is memoryview:
        return "It is a view of another object's memory.", _Nature("", "Store its bytes", "bytes({})")
    if kind is types.GeneratorType:
        why = f"It is a generator ({obj.__qualname__}), whose paused frame cannot be saved."
        return why, _Nature("", "Store a list of its items if they are finite, or call it inside the rank")
    if issubclass(kind, weakref.ref):
        why = "It is a weak reference, which means nothing where its referent is a copy."
        return why, _Nature("", "Hold the object itself, or drop the reference")
    if kind in weakref.ProxyTypes:
        return "It is a weak proxy.", _Nature("", "Hold the object itself, or drop the proxy")
    if issubclass(kind, (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)):
        return "It holds weak references.", _Nature("", "Use an ordinary dictionary", "dict({})")
    if issubclass(kind, types.ModuleType):
        why = f"It is the module {anatomy.namespace(obj).get('__name__')}, and modules are not pickled."
        return why, _Nature("", "Store its name, and call importlib.import_module where it is used")
    if kind in (types.TracebackType, types.FrameType):
        return "It refers to running code.", _Nature("", "Store the text from the traceback module instead")
    if "__next__" in dir(kind) and not issubclass(kind, io.IOBase) and _nature(obj) is None:
        return "It is an iterator in mid-flight.", _Nature(
            "", "Keep what it iterates over, and call iter() in the rank"
        )
    return None


def _unpicklable(case: Case) -> Advice:
    obj = case.obj
    if (
        special := _torchscript(case)
        or _multiprocessing(case)
        or _yaml_name(case)
        or hooks.careless_getattr(case)
        or _made_by_hook(case)
    ):
        return special
    if stateless := _stateless(obj):
        why, nature = stateless
    else:
        nature = _nature(obj) or _Nature("")
        why = _describe(case, nature)
    if user := _using_function(case):
        return user._replace(why=f"{why} {user.why}")
    if case.transport.writes_text:
        return Advice(why, _for_yaml(case, nature.value))
    if ignoring := _ignoring(case):
        return Advice(
            why, (case.change(nature.remedy, nature.value) if nature.value else f"{nature.remedy}.") + ignoring
        )
    owner = case.owner
    siblings = [c.target.step.attribute for c in case.members[:20] if c.target.parent is owner]
    if len(siblings) > 1 and owner:
        why += f" {definitions.name_of(owner.obj)} holds {len(siblings)} such attributes: {listing(siblings)}."
    if owner and not nature.value:
        kind = type(owner.obj)
        remedy = nature.remedy.removesuffix(", and send the object without it")
        fix = f"{remedy}. Or leave it out in the __getstate__ of {titled(kind)}, and make it again in __setstate__."
        return Advice(why, fix, (definitions.locate(kind),))
    tail = " Cloudpickle can send it, so it works in %ddp_trial." if case.by_value else ""
    return Advice(why + tail, case.change(nature.remedy, nature.value) if nature.value else f"{nature.remedy}.")


def _describe(case: Case, nature: _Nature) -> str:
    if not case.first.is_handle:
        if nature.noun:
            return f"It is {nature.noun}, which exists only in this process."
        if case.fault.function:
            return f"Its {case.fault.function} refuses to serialize it."
        return f"Its state lives in native code, and {definitions.package_of(type(case.obj))} does not serialize it."
    inner = [place.obj for culprit in (case.first, *case.first.inside) for place in (culprit.source, culprit.target)]
    inner += [place.obj for culprit in (case.first, *case.first.inside) for place in _between(culprit.source, case)]
    held = [found.noun for obj in inner if obj is not case.obj and (found := _nature(obj))]
    start = f"It is {nature.noun} and holds" if nature.noun else "It holds"
    if held and held != [nature.noun]:
        return f"{start} {listing(held, 4)}, which cannot leave this process."
    if nature.noun:
        return f"It is {nature.noun}, which exists only in this process."
    return f"Its inner workings include {a(definitions.name_of(type(case.source)))} that cannot leave this process."


def _between(source: Any, case: Case) -> list[Any]:
    chain = list(source.lineage())
    return chain[: chain.index(case.target)] if case.target in chain else []


def _torchscript(case: Case) -> Advice | None:
    if not anatomy.is_from(case.obj, "torch.jit", "ScriptModule"):
        return None
    fix = "Send the plain module and script it inside the rank, or use torch.jit.save here and torch.jit.load there."
    return Advice("It is compiled TorchScript, which has a file format of its own.", fix)


def _multiprocessing(case: Case) -> Advice | None:
    error = case.fault.error
    if definitions.package_of(type(case.source)) != "multiprocessing":
        return None
    if "fork context" in error:
        name = definitions.name_of(case.obj)
        maker = {"Synchronized": "Value", "SynchronizedArray": "Array", "SynchronizedString": "Array"}.get(name, name)
        why = "It was made in the fork context, so its semaphore has no name that a spawned process could open."
        return Advice(why, f'Make it in the spawn context, with multiprocessing.get_context("spawn").{maker}.')
    if "inheritance" in error:
        why = "It can only be passed to a process while that process is being started."
        fix = "Pass it as an argument of the new process, or make it with a multiprocessing.Manager()."
        return Advice(why, fix)
    return None


def _yaml_name(case: Case) -> Advice | None:
    if not case.transport.writes_text or "dictionary update sequence" not in case.fault.error:
        return None
    why = "It asks to be saved by its name alone. Pickle understands that, and PyYAML does not."
    if anatomy.is_from(case.obj, "torch", "dtype"):
        advice = "Store its name, and get it back with getattr(torch, name)"
        return Advice(why, case.change(advice, repr(str(case.obj).removeprefix("torch."))))
    return Advice(why, _for_yaml(case, "str({})"))


def _for_yaml(case: Case, value: str) -> str:
    fix = case.change("Write plain values to YAML", value) if value else "Write only plain values to YAML."
    return fix + _ignoring(case)


def _ignoring(case: Case) -> str:
    if not (key := re.search(r"\.hparams(\['\w+'\])", case.path)):
        return ""
    return f"\nOr keep it out of the hyperparameters, with save_hyperparameters(ignore={key[1]})."


def _made_by_hook(case: Case) -> Advice | None:
    """What failed is in the object's pickled state, and no attribute holds it."""
    if case.source is case.obj or case.first.is_handle:
        return None
    source, kind = case.source, type(case.obj)
    if kind is types.FunctionType and anatomy.is_a(source, types.ModuleType):
        module = str(anatomy.namespace(source).get("__name__"))
        why = f"{titled(case.obj)} mentions {module}, so cloudpickle sends that along, and it is no ordinary module."
        fix = f"Write `import {module.partition('.')[0]}` inside {case.obj.__name__}."
        return Advice(why, fix, (definitions.locate(case.obj),))
    what = f"an object of type {definitions.name_of(type(source))}"
    hook = definitions.users_method(kind, *definitions.HOOKS)
    if hook is None:
        why = f"Its pickled state includes {what}, which cannot be serialized."
        return Advice(why, IN_THE_RANK)
    why = f"No attribute is at fault: its {titled(hook)} adds {what} to the state, which cannot be serialized."
    plain = "a list of its items" if "__next__" in dir(type(source)) else "plain data"
    fix = f"Let {hook.__name__} return {plain} in its place, and rebuild the rest in __setstate__."
    return Advice(why, fix, (definitions.locate(hook),))


def _using_function(case: Case) -> Advice | None:
    """For a global, a captured variable or a class attribute, which travel with code that is sent by value."""
    holder, step = case.target.parent, case.target.step
    if holder is None or not definitions.is_definition(holder.obj):
        return None
    name, user, place = step.attribute, titled(holder.obj), (definitions.locate(holder.obj),)
    if anatomy.is_a(holder.obj, type):
        why = f"It is an attribute of the class {user}, which is sent by value."
        return Advice(why, "Set it inside the rank, and not in the class's body.", place)
    role = "uses the global" if "__globals__" in step.after else "captures the variable"
    why = f"{user} {role} {name}, which is sent along with its code."
    return Advice(why, f"Create {name} inside the function that runs in the rank, and pass it on from there.", place)


def _bad_descriptor(case: Case) -> Advice:
    why = f"Spawn hands its file descriptor to the new process, and that descriptor {case.fault.detail}."
    if anatomy.is_from(case.obj, "torch", "Tensor"):
        why += " A tensor that maps a file does not keep one."
        return Advice(why, case.change("Map the file inside the rank, or send a copy", "{}.clone()"))
    return Advice(why, "Open it again before spawning, or send the object without it.")


ADVISERS = {"unpicklable": _unpicklable, "bad-descriptor": _bad_descriptor}
