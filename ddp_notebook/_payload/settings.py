"""What the caller has set for their whole process: logging levels, warning filters and torch's switches."""

import contextlib
import logging
import re
import sys
import warnings
from typing import Any

from ddp_notebook._internals import torch_settings
from ddp_notebook._protocol.state import Console, Filter, Settings


def capture() -> Settings:
    known = list(logging.root.manager.loggerDict.items())
    loggers = {"": logging.root} | {name: logger for name, logger in known if isinstance(logger, logging.Logger)}
    consoles = [
        Console(name, handler.level, formatter._fmt or "", formatter.datefmt)
        for name, logger in loggers.items()
        for handler in logger.handlers
        if type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr)
        if type(formatter := handler.formatter or logging.Formatter()) is logging.Formatter
        if type(formatter._style) is logging.PercentStyle
    ]
    filters = [
        Filter(action, _pattern(message), _name(category), _pattern(module), line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]
    levels = {name: logger.level for name, logger in loggers.items() if logger.level or not name}
    return Settings(levels, logging.root.manager.disable, tuple(consoles), tuple(filters), torch_settings.read())


def apply(settings: Settings) -> None:
    """Call it once the target is loaded, since libraries make their own settings when they are imported."""
    torch_settings.write(settings.torch)
    if settings.disabled_up_to:
        logging.disable(settings.disabled_up_to)
    for name, level in settings.levels.items():
        if logging.getLogger(name).level != level:  # setting one visits every logger
            logging.getLogger(name).setLevel(level)
    for console in settings.consoles:
        logger = logging.getLogger(console.logger)
        # A library that has yet to be imported adds its own.
        if not logger.handlers and console.logger.partition(".")[0] not in _unimported(settings):
            logger.addHandler(handler := logging.StreamHandler())
            handler.setLevel(console.level)
            handler.setFormatter(logging.Formatter(console.layout, console.date_layout))
    for each in reversed(settings.filters):
        with contextlib.suppress(re.error):
            action: Any = each.action
            warnings.filterwarnings(action, each.message, _category(each.category), each.module, each.line)


def _unimported(settings: Settings) -> set[str]:
    from importlib.util import find_spec

    tops = {console.logger.partition(".")[0] for console in settings.consoles} - sys.modules.keys()
    return {name for name in tops if name.isidentifier() and find_spec(name)}


def _pattern(pattern: "re.Pattern[str] | str | None") -> str:
    return f"{re.escape(pattern)}\\Z" if isinstance(pattern, str) else pattern.pattern if pattern else ""


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class _ByName(type):
    """Stands for a category whose module the rank has not imported, and may never."""

    def __subclasscheck__(cls, kind: type) -> bool:
        return any(_name(base) == _name(cls) for base in kind.__mro__)


def _category(name: str) -> type[Warning]:
    module, _, qualified = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualified)
    if isinstance(found, type) and issubclass(found, Warning):
        return found
    stand_in: Any = _ByName(qualified, (Warning,), {"__module__": module, "__qualname__": qualified})
    return stand_in  # type: ignore[no-any-return]
