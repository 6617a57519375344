"""The source of the small functions and classes that a cell may define. Each imports for itself.

Pickle, `copy` and PyYAML all ask `copyreg`'s table how to copy a type. An entry that knows single objects lets one of
them be told how to travel while it stays what it is, for all who hold it. Recipes run when it is sent, so a copy gets
what it holds then.
"""

_SOURCE = '''
def send_as(obj, recipe, table=None):
    """Leave `obj` as it is here. `recipe(obj)` says how each copy of it is made, as `__reduce__` would."""
    import copyreg, operator, weakref

    table = copyreg.dispatch_table if table is None else table
    usual = table.get(type(obj), operator.methodcaller("__reduce_ex__", 2))
    if not hasattr(usual, "recipes"):

        def reduce(it, *more):
            __tracebackhide__ = True
            return reduce.recipes.get(id(it), usual)(it, *more)

        table[type(obj)], reduce.recipes, reduce.usual = reduce, {}, usual
    entry = table[type(obj)]
    earlier, entry.recipes[id(obj)] = entry.recipes.get(id(obj), entry.usual), recipe
    try:
        weakref.finalize(obj, entry.recipes.pop, id(obj), None)
    except TypeError:  # then hold it, so that no other object gets its id
        recipe.obj = obj
    recipe.earlier = earlier


def when_sent(owner, name, change=None):
    """Leave `owner` as it is here. For the attribute `name` its copies get `change(value)`, or go without."""

    def reduce(it):
        __tracebackhide__ = True
        make, arguments, state, *rest = reduce.earlier(it)
        state = {key: change(value) if key == name else value for key, value in state.items() if change or key != name}
        return make, arguments, state, *rest

    send_as(owner, reduce)


class CallOnArrival:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


class SendableFunction:
    """Is `function` here. A copy is `twin`, the same code under a name, with the present values of `names`."""

    __slots__ = ("function", "_twin", "_names", "_defaults", "__dict__", "__weakref__")

    def __init__(self, function, twin, names=(), defaults=()):
        self.function, self._twin, self._names, self._defaults = function, twin, names, defaults
        self.__dict__ = function.__dict__

    def __call__(self, /, *arguments, **keywords):
        return self.function(*arguments, **keywords)

    def __get__(self, owner, cls=None):
        import types

        return self if owner is None else types.MethodType(self, owner)

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        import functools, inspect

        cells = dict(zip(self.__code__.co_freevars, self.__closure__ or ()))
        values = [cells[name].cell_contents if name in cells else self.__globals__[name] for name in self._names]
        if isinstance(self._twin, type):
            return self._twin, tuple(values)
        parameters = inspect.signature(self.function, follow_wrapped=False).parameters
        defaults = {name: parameters[name].default for name in self._defaults}
        return functools.partial(self._twin, *values, **defaults).__reduce__()


class SendableIterator:
    """Is `iterator` here. To be sent it is run to its end, and both sides get the items that it had left."""

    def __init__(self, iterator):
        import collections

        self.iterator, self.ahead = iterator, collections.deque()

    def __iter__(self):
        return self

    def __next__(self):
        return self.ahead.popleft() if self.ahead else next(self.iterator)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.iterator, name)

    def __reduce__(self):
        self.ahead.extend(self.iterator)
        return iter, (list(self.ahead),)


class WithoutGraph:
    """Arrives as the values of `tensor`. A view of a parameter arrives as a view of its copy, and learns with it."""

    def __init__(self, tensor):
        has_graph = getattr(tensor, "grad_fn", None) is not None
        base = tensor._base if has_graph else None
        self.base = base if base is not None and base.is_leaf and base.dtype == tensor.dtype else None
        self.values = tensor.detach() if has_graph else tensor

    def __reduce__(self):
        import operator, torch

        if self.base is None:
            return operator.getitem, ((self.values,), 0)
        return torch.as_strided, (self.base, self.values.shape, self.values.stride(), self.values.storage_offset())

    def __deepcopy__(self, memo):
        import copy, torch

        if self.base is None:
            return copy.deepcopy(self.values, memo)
        base = copy.deepcopy(self.base, memo)
        offset = self.values.storage_offset() - self.base.storage_offset() + base.storage_offset()
        with torch.enable_grad():
            return base.as_strided(self.values.shape, self.values.stride(), offset)


def send_without_graph(tensor):
    """Leave `tensor` as it is here. Spawn and deepcopy, which refuse its graph, keep their own tables."""
    import copy, multiprocessing.reduction

    spawning, copying = multiprocessing.reduction.ForkingPickler._extra_reducers, copy._deepcopy_dispatch
    copying.setdefault(type(tensor), type(tensor).__deepcopy__)
    send_as(tensor, lambda it: WithoutGraph(it).__reduce__(), spawning)
    send_as(tensor, lambda it, memo: copy.deepcopy(WithoutGraph(it), memo), copying)


def renew_locks(shared):
    """Give a lock, value or queue of multiprocessing locks that spawn can pass. It stays the same object."""
    from multiprocessing import get_context, synchronize

    if not isinstance(shared, synchronize.SemLock):
        for part in vars(shared).values():
            if type(part).__module__ == synchronize.__name__:
                renew_locks(part)
        if "acquire" in vars(shared):
            shared.acquire, shared.release = shared._lock.acquire, shared._lock.release
    elif (old := shared._semlock).name is None:
        synchronize.SemLock.__init__(shared, old.kind, old._get_value(), old.maxvalue, ctx=get_context("spawn"))


def appending(file, path):
    """The recipe for a copy of an open log. From then on this side appends too, or it would write over the copy."""
    import fcntl, io, os

    if not file.closed:
        file.flush()
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return io.open, (path, "ab", 0) if "b" in file.mode else (path, "a", 1, file.encoding)


def resolved(config):
    """The recipe for a copy of an OmegaConf, with its interpolations worked out."""
    import copy, operator, omegaconf

    config = copy.deepcopy(config)
    omegaconf.OmegaConf.resolve(config)
    return operator.getitem, ((config,), 0)


def reopen(path, mode, encoding, position):
    """Open a file where its reader had got to."""
    file = open(path, mode, encoding=encoding)
    file.seek(position)
    return file


def database_from(script):
    """A database in memory, with the contents of another."""
    import sqlite3

    connection = sqlite3.connect(":memory:")
    connection.executescript(script)
    return connection


def bound_logger(extra):
    """This process's own loguru logger, with the same fields."""
    from loguru import logger

    return logger.bind(**extra)


def far_end_first(link, name):
    """The links of a chain, in an order in which none has to wait for the next."""
    links = {}
    while link is not None and id(link) not in links:
        links[id(link)] = link
        link = getattr(link, name, None)
    return list(links.values())[::-1]


def rebuild(cls, attributes):
    """An instance with these attributes, made without running any of its methods."""
    new = object.__new__(cls)
    object.__getattribute__(new, "__dict__").update(attributes)
    return new


def rebuild_container(cls, base, items, attributes):
    """A list, dictionary or set of a subclass, which gets its attributes before its items."""
    new = base.__new__(cls)
    vars(new).update(attributes)
    (base.extend if hasattr(base, "extend") else base.update)(new, items)
    return new


def new_parametrized(cls, names):
    """An empty layer, of the class that torch makes for one with these parametrizations."""
    from torch.nn.utils import parametrize

    layer = cls.__new__(cls)
    parametrize._inject_new_class(layer)
    for name in names:
        parametrize._inject_property(layer, name)
    return layer


def new_generic(origin, arguments):
    """An empty instance of `origin[arguments]`."""
    return object.__new__(origin[arguments])


def publish(module, name, definition):
    """Send a class or function as `module.name`. Here it stays the same object, so its instances follow."""
    definition.__module__, definition.__qualname__ = module.__name__, name
    setattr(module, name, definition)


def _receive_globals(definition, values):
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        if owner:
            setattr(globals()[owner], name, value)
        else:
            globals()[name] = value


def _send_globals_along(uses):
    """Have multiprocessing send each definition from here with the present values of its globals and attributes."""
    import functools, pkgutil, types
    from multiprocessing import context, parent_process, reduction

    usual = getattr(reduction.ForkingPickler, "reducer_override", lambda pickler, obj: NotImplemented)
    kinds = type, types.FunctionType, type(functools.cache(len))

    def reducer_override(pickler, obj):
        is_ours = issubclass(type(obj), kinds) and obj.__module__ == __name__
        names = is_ours and uses.get(obj.__qualname__.partition(".")[0])
        is_starting = names and context.get_spawning_popen()
        if not names or (parent_process() and not is_starting):  # a worker's results need none
            return usual(pickler, obj)
        values = {}
        for path in names:
            owner, _, name = path.rpartition(".")
            source = vars(globals()[owner]) if owner else globals().get("_notebook", globals())
            values |= {path: source[name]} if name in source else {}
        if not is_starting:  # only a process that is starting can be given multiprocessing's locks and queues
            values = {key: value for key, value in values.items() if "multiprocessing." not in type(value).__module__}
        return pkgutil.resolve_name, (f"{__name__}:{obj.__qualname__}",), values, None, None, _receive_globals

    reduction.ForkingPickler.reducer_override = reducer_override
'''

SOURCES = {block.split()[1].partition("(")[0].rstrip(":"): block for block in _SOURCE.strip().split("\n\n\n")}
