"""The source of the small functions and classes that a cell may define. Each stands alone, and imports for itself.

Pickle, `copy` and PyYAML all look `__reduce_ex__` up on the instance. So one object can be told how to travel, while it
stays what it is, for all who hold it, and no other object of its type is touched.
"""

_SOURCE = '''
def send_as(obj, make, *arguments):
    """Leave `obj` as it is here, and have each copy of it made by `make(*arguments)`."""
    vars(obj)["__reduce_ex__"] = lambda protocol: (make, arguments)


class Remade:
    """Acts as `original` here, and has each copy of it made by `make(*arguments)`."""

    def __init__(self, original, make, *arguments):
        vars(self).update(_original=original, _recipe=(make, arguments))

    def __getattr__(self, name):
        return getattr(self._original, name)

    def __setattr__(self, name, value):
        setattr(self._original, name, value)

    def __enter__(self):
        return self._original.__enter__()

    def __exit__(self, *error):
        return self._original.__exit__(*error)

    def __deepcopy__(self, memo):
        return Remade(self._recipe[0](*self._recipe[1]), self._recipe[0], *self._recipe[1])

    def __reduce__(self):
        return self._recipe


class SendableLock:
    """The same lock here. In another process it is a new one, made by `make()`."""

    def __init__(self, lock, make):
        self._lock, self._make = lock, make

    def __getattr__(self, name):
        return getattr(self._lock, name)

    def __enter__(self):
        return self._lock.__enter__()

    def __exit__(self, *error):
        self._lock.release()

    def __reduce__(self):
        return self._make, ()


class Call:
    """Arrives as the result of `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe


def when_sent(owner, change):
    """Leave `owner` as it is here, and let `change` edit the attributes that go into each copy of it."""
    usual = owner.__reduce_ex__

    def reduce(protocol):
        make, arguments, state, *rest = usual(protocol)
        state = {name: value for name, value in state.items() if name != "__reduce_ex__"}
        change(state)
        return make, arguments, state, *rest

    vars(owner)["__reduce_ex__"] = reduce


def share_for_appending(file):
    """Let copies of an open file append to it. So does this side, or it would write over their lines."""
    import fcntl, io, os

    path = os.path.abspath(file.name)
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)

    def reduce(protocol):
        file.flush()
        return io.open, (path, "ab", 0) if "b" in file.mode else (path, "a", 1, file.encoding)

    file.__reduce_ex__ = reduce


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


def sendable_reference(target, along):
    """A weak reference whose copy points at the copy of `target`, or at nothing if that does not come `along`."""
    import weakref

    class Reference(weakref.ref):
        def __reduce__(self):
            return (weakref.ref, (self(),)) if along and self() is not None else (type, (None,))

    return Reference(target)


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
'''

SOURCES = {block.split()[1].partition("(")[0].rstrip(":"): block for block in _SOURCE.strip().split("\n\n\n")}
