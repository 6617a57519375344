"""Classes whose own serialization code fails, going out or coming back, and shapes that pickle cannot follow."""

import types

from ddp_notebook._check.advice.case import IN_THE_RANK, Advice, Case, code, listing, titled
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._findings import a

_REDUCE = "a __reduce__ that returns a callable and a tuple of its arguments"


def _failing_hook(case: Case) -> Advice:
    obj, kind = case.obj, type(case.source)
    if "parametrizations" in anatomy.namespace(obj).get("_modules", ()):
        lines = [
            f"torch.nn.utils.parametrize.remove_parametrizations({case.path}, {name!r})"
            for name in obj.parametrizations
        ]
        why = "A parametrization gave it a class that is made on the fly and refuses to be pickled."
        return Advice(
            why,
            "Send its state_dict() and build it in the rank, or fold the parametrization in:" + code("\n".join(lines)),
        )
    if advice := careless_getattr(case):
        return advice
    hook = anatomy.lookup(kind, case.fault.function)
    if type(hook) is not types.FunctionType or not definitions.is_users(hook):
        return Advice(f"Its {case.fault.function or 'serialization code'} raises.", IN_THE_RANK)
    places = (definitions.locate(hook),)
    why, fix = (
        f"Its {titled(hook)} raises.",
        f"Mend {hook.__name__}, or build the object inside the rank and send its settings.",
    )
    held = [culprit.target.step.attribute for culprit in case.members if culprit.kind == "unpicklable"]
    if held:
        why += f" Beneath it, {listing(held)} cannot be serialized either."
        return Advice(why, f"Let {hook.__name__} leave those out, and make them again in __setstate__.", places)
    return Advice(why, fix, places)


def careless_getattr(case: Case) -> Advice | None:
    kind = type(case.source)
    hook = anatomy.lookup(kind, "__getattr__")
    # A __getattr__ that is a dict's own method leaves no frame, only the name that it was asked for.
    is_borrowed = hook is not None and type(hook) is not types.FunctionType and not case.fault.function
    if not definitions.is_users(kind) or not (case.fault.function == "__getattr__" or is_borrowed):
        return None
    where = definitions.locate(hook if type(hook) is types.FunctionType else kind)
    why = (
        f"Its __getattr__ ({where}) is asked for special methods such as __setstate__, even on a copy that has no "
        "attributes yet. It must answer with AttributeError."
    )
    fix = 'Begin it with `if name.startswith("__"): raise AttributeError(name)`.'
    return Advice(why, fix, (where,))


def _load_failure(case: Case) -> Advice:
    obj, kind, function = case.source, type(case.source), case.fault.function
    hook = anatomy.lookup(kind, function)
    if advice := careless_getattr(case):
        return advice
    if "process group has not been initialized" in case.fault.error:
        why = "It is bound to this process's process group, which the loading side does not have."
        if anatomy.is_from(obj, "torch.nn.parallel", "DistributedDataParallel"):
            return Advice(why, case.change("Send what it wraps, and wrap that inside the rank", "{}.module"))
        return Advice(why, IN_THE_RANK)
    if function in ("__hash__", "__eq__"):
        why = (
            "One of its members leads back to it. That member is hashed into it while still being rebuilt, before it "
            "has the attributes that its __hash__ reads."
        )
        value = "list({}.items())" if issubclass(kind, dict) else "list({})"
        return Advice(why, case.change("Use a list, or let the member's class hash by identity", value))
    if kind is types.MethodType:
        why = f"A method is sent as its object and its name, and that object has no attribute {obj.__name__!r}."
        value = "functools.partial({0}.__func__, {0}.__self__)"
        return Advice(
            why,
            case.change("Define it in the class under that name, or bind a top-level function", value),
            (definitions.locate(obj.__func__),),
        )
    where = (definitions.locate(kind),) if definitions.is_users(kind) else ()
    if (
        not function
        and "argument" in case.fault.error
        and not definitions.users_method(kind, "__reduce__", "__reduce_ex__")
    ):
        return _constructor(case, kind)._replace(locations=where)
    if type(hook) is types.FunctionType and definitions.is_users(hook):
        if function in ("__setitem__", "append", "extend"):
            why = f"It is filled through its {titled(hook)} before its attributes are restored."
            return Advice(why, f"Have it rebuilt by its constructor, with {_REDUCE}.", (definitions.locate(hook),))
        why = f"It is dumped without error, but its {titled(hook)} raises when the copy is rebuilt."
        fix = "Make it work from the saved state alone; __init__ does not run on a copy."
        if function == "__setstate__":
            return Advice(why, fix, (definitions.locate(hook),))
    why = "It is dumped without error, but cannot be rebuilt from what was saved."
    if where:
        return Advice(why, f"Tell pickle how to rebuild {a(titled(kind))}, with {_REDUCE}.", where)
    return Advice(why, IN_THE_RANK)


def _run_time_state(case: Case) -> Advice:
    hook = definitions.users_method(type(case.source), "__setstate__", "__init__", "__new__")
    why = (
        f"It loads in a copy of this process, and not in a new one. {f'Its {titled(hook)}' if hook else 'Loading it'} "
        "needs something that was registered or set here at run time."
    )
    fix = "Do that at the top of the module that defines its class, or send finished values that do not need it."
    return Advice(why, fix, (hook and definitions.locate(hook),))


def _constructor(case: Case, kind: type) -> Advice:
    if issubclass(kind, BaseException):
        why = f"An exception is rebuilt by calling its class with its `args`, and {titled(kind)} takes other arguments."
        if not definitions.is_users(kind):
            return Advice(why, case.change("Keep its text instead", "RuntimeError(str({}))"))
        value = "BaseException.__new__, (type(self), *self.args), vars(self)"
        return Advice(why, case.add_method("Rebuild it without calling __init__", "__reduce__", value))
    method = "__new__" if "__new__" in case.fault.error else "__init__"
    found = anatomy.lookup(kind, method)
    function = getattr(found, "__func__", found)
    names = function.__code__.co_varnames[1 : function.__code__.co_argcount] if hasattr(function, "__code__") else ()
    values = "(" + "".join(f"self.{name}, " for name in names).removesuffix(" ") + ")"
    why = f"A copy is made by calling the {method} of {titled(kind)}, without the arguments that it needs."
    hook, value = ("__getnewargs__", values) if method == "__new__" else ("__reduce__", f"type(self), {values}")
    if not all(name in anatomy.namespace(case.source) or anatomy.lookup(kind, name) for name in names):
        return Advice(why, f"Keep {listing(list(names))} as attributes, and let a {hook} return {value}.")
    return Advice(why, case.add_method("Say what they are", hook, value))


def _with_hook(case: Case, why: str, fix: str) -> Advice:
    hook = definitions.users_method(type(case.source), *definitions.HOOKS)
    return Advice(why.format(titled(hook) if hook else "serialization code"), fix, (hook and definitions.locate(hook),))


def _malformed(case: Case) -> Advice:
    return _with_hook(case, "Its {} returns something that pickle cannot use.", f"Give it {_REDUCE}.")


def _reduce_cycle(case: Case) -> Advice:
    why = "The arguments that its {} gives for rebuilding it lead back to it, so it would have to exist before itself."
    advice, value = (
        "Pass what points back as state, which is set afterwards",
        "object.__new__, (type(self),), vars(self)",
    )
    return _with_hook(case, why, case.add_method(advice, "__reduce__", value))


def _mutation(case: Case) -> Advice:
    fix = "Let it change only a copy, such as `state = vars(self).copy()`."
    return _with_hook(case, "Its {} changes a container that is being serialized at that moment.", fix)


def _changes_itself(case: Case) -> Advice:
    names = listing(list(case.first.source.visit.changed)).replace("{", "{{").replace("}", "}}")
    why = f"Its {{}} changes the object itself ({names}), so really sending it alters the original."
    return _with_hook(case, why, _mutation(case).fix)


def _too_deep(case: Case) -> Advice:
    hook = definitions.users_method(type(case.obj), *definitions.HOOKS)
    why = f"It starts a chain of {definitions.name_of(case.obj)} objects, deeper than the serializer can recurse."
    if hook:
        why += f" If its {titled(hook)} makes a new one each time, the chain never ends."
    fix = "Store the links as a flat list with indices, or build them in the rank."
    return Advice(
        why,
        fix
        + "\nFor a few thousand levels, this is enough on Python 3.11 or older:"
        + code("sys.setrecursionlimit(20_000)"),
    )


ADVISERS = {
    "failing-hook": _failing_hook,
    "load-failure": _load_failure,
    "run-time-state": _run_time_state,
    "malformed": _malformed,
    "reduce-cycle": _reduce_cycle,
    "mutation": _mutation,
    "changes-itself": _changes_itself,
    "too-deep": _too_deep,
}
