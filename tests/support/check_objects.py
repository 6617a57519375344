"""Classes for the check's tests. A new process can import them, and quickly, since they need no torch."""

import collections
import ctypes
import dataclasses
import functools
import itertools
import os
import random
import threading
import time

Pair = collections.namedtuple("Pair", "left right")


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        return self


class Slotted:
    __slots__ = ("part",)

    def __init__(self, part):
        self.part = part


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    part: object


class ByArguments:
    def __init__(self, part):
        self.part = part

    def __reduce__(self):
        return ByArguments, (self.part,)


class Forgetful(Box):
    def __getstate__(self):
        return {**vars(self), "cache": None}


class Injecting:
    def __getstate__(self):
        return {"guard": threading.Lock()}


class Refusing(Box):
    def __getstate__(self):
        raise ValueError("not now")


class Unloadable(Box):
    def __setstate__(self, state):
        self.size = state["no such key"]


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class CodedError(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")


class Malformed:
    def __reduce__(self):
        return Malformed, "no tuple"


class Named(Box):
    def __hash__(self):
        return hash(self.name)


class Segfaulting:
    def __getstate__(self):
        ctypes.string_at(0)


class Exiting(Box):
    def __setstate__(self, state):
        os._exit(3)


class Hanging:
    def __getstate__(self):
        time.sleep(600)


class Endless:
    def __reduce__(self):
        return list, (), None, itertools.count()


class Breeding:
    def __getstate__(self):
        return {"child": Breeding()}


class SelfEmptying(Box):
    def __getstate__(self):
        random.random()
        del self.cache
        return vars(self)


class OwnsFile:
    """A copy empties the file when it is loaded, and removes it when it is freed."""

    def __init__(self, path):
        self.path, self.is_copy = path, False

    def __setstate__(self, state):
        vars(self).update(state, is_copy=True)
        open(self.path, "w").close()

    def __del__(self):
        if self.is_copy:
            os.remove(self.path)


class Touchy(Box):
    def __repr__(self):
        os._exit(4)

    __str__ = __len__ = __bool__ = __iter__ = __repr__


def _identity(value):
    return value


def partial_of(part):
    return functools.partial(_identity, part)


def closure_over(part):
    return lambda: part


def chain(length):
    return functools.reduce(lambda rest, _: Box(next=rest), range(length), None)


class Acting(Box):
    """Its `__getstate__` does something to what it holds, and sends nothing."""

    def __getstate__(self):
        self.action(self.held)
        return {}
