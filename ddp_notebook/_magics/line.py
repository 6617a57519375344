"""Takes a magic's line apart: flags, on either side of a Python expression or in front of a script."""

import ast
import builtins
import itertools
import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from IPython.utils.text import DollarFormatter

from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._results.origin import Form

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\ |\S)+""")
# Before any other character, a backslash is part of the word, as in a pattern.
_QUOTED_OR_ESCAPED = re.compile(r"""("[^"]*"|'[^']*')|\\([ ()\[\]&;~])""")
_HOME = re.compile(r"(^|^[\w.+-]+=)(~[\w.-]*)(?=/|$)")
_QUOTED = re.compile(r"""(["']).*?\1""")
_FLAG_OR_COMMENT = re.compile(r"\s+(?=--?[A-Za-z]|#)")
_DOLLAR = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_FILLED_IN = ("rank", "local_rank", "world_size")
_TOO_DEEP = "The expression is nested too deeply. Assign its parts to variables first."


@dataclass(frozen=True)
class ParsedTarget:
    """What a line asks to be run."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    form: Form = "expression"
    notes: tuple[str, ...] = ()  # on how the line was read


@dataclass(frozen=True)
class Scope:
    """The variables where the magic was typed."""

    names: dict[str, Any]

    def words(self, text: str) -> list[str]:
        """Split as a shell would, with `~`, `{x}` and `$x` expanded and a trailing comment left out."""
        typed = itertools.takewhile(lambda word: not word.startswith("#"), _WORD.findall(text))
        lexer = shlex.shlex(" ".join(map(_as_quoted, typed)), posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
        try:
            return [self._expand(word) for word in lexer]
        except ValueError as error:
            raise WrongCall(f"Cannot read {text.strip()!r}: {str(error).lower()}.") from error

    def evaluate(self, expression: ast.expr) -> Any:
        try:
            code = compile(ast.fix_missing_locations(ast.Expression(expression)), "<magic>", "eval")
        except RecursionError:
            raise WrongCall(_TOO_DEEP) from None
        try:
            return eval(code, self.names)
        except (NameError, AttributeError) as error:
            # Only a mistake in the line itself is ours to explain. One in the user's code needs its traceback.
            raised_in = error.__traceback__ and error.__traceback__.tb_next
            typed = {getattr(node, "id", getattr(node, "attr", None)) for node in ast.walk(expression)} - {None}
            missing = error.name or ""
            if missing not in typed or (isinstance(error, NameError) and raised_in and raised_in.tb_next):
                raise
            raise WrongCall(self._misspelt(error, missing)) from None

    def _expand(self, word: str) -> str:
        try:
            return str(DollarFormatter().vformat(word, (), self.names))
        except Exception:  # It evaluates the user's code. Like IPython, it leaves the rest to the shell's rules.
            return os.path.expandvars(word)

    def _misspelt(self, error: NameError | AttributeError, missing: str) -> str:
        if isinstance(error, AttributeError):
            return f"{str(error).rstrip('.')}.{suggestion(missing, dir(error.obj))}"
        if missing in _FILLED_IN:
            return f"{missing!r} is not defined here. Leave it out: each rank fills in the parameter of that name."
        hint = suggestion(missing, [name for name in self.names if not name.startswith("_")])
        return f"{missing!r} is not defined.{hint or suggestion(missing, dir(builtins)) or ' Run its cell first.'}"


def parse(parser: flags.Parser, line: str, scope: Scope, scripts: bool = False) -> tuple[dict[str, Any], str]:
    """The options, and the text of the target. All that follows a script's name is the script's own."""
    words = list(_WORD.finditer(line))
    taken = flags.split_leading(parser, [word[0] for word in words])
    start = words[taken].start() if taken < len(words) else len(line)
    target, trailing = _without_dollars(line[start:].strip(), scope, scripts), ""
    if target.startswith("#"):
        target = ""
    elif not (scripts and is_script(target, scope)):
        # Inside brackets or a string, what comes before is no whole expression.
        ends = (gap.start() for gap in _FLAG_OR_COMMENT.finditer(target) if _parses(target[: gap.start()]))
        end = next(ends, len(target))
        target, trailing = target[:end], target[end:]
    return parser.read(scope.words(line[:start]) + scope.words(trailing)), target


def _without_dollars(target: str, scope: Scope, scripts: bool) -> str:
    """`$name` is the variable. Where it holds text, IPython's users mean that text: a script's path, or a name."""
    if not (found := _DOLLAR.match(target)):
        return target
    name, rest = found[1] or found[2], target[found.end() :]
    value = scope.names.get(name)
    if isinstance(value, (str, os.PathLike)) and not rest[:1].strip():
        text = str(value)
        if scripts and text.endswith(".py"):
            return shlex.quote(text) + rest
        if _parses(text) and re.split(r"\W", text)[0] in scope.names:
            return text + rest
    return name + rest


def without_semicolon(line: str) -> str:
    """It may stand before a comment."""
    comment = next((word.start() for word in _WORD.finditer(line) if word[0].startswith("#")), len(line))
    return line[:comment].rstrip().rstrip(";") if line[:comment].rstrip().endswith(";") else line


def asks_for_help(line: str) -> bool:
    """After a script's name, the flag is the script's."""
    for word in _WORD.findall(line):
        if word in ("-h", "--help"):
            return True
        if word.startswith("#") or word in flags.MODULE or _unquoted(word).endswith(".py"):
            break
    return False


def is_script(target: str, scope: Scope) -> bool:
    first = _WORD.match(target)
    path = _unquoted(first[0]) if first else ""
    if path in flags.MODULE:
        return True
    return path.endswith(".py") and (os.path.isfile(path) or path.partition(".")[0] not in scope.names)


def expression(source: str) -> ast.expr:
    try:
        return ast.parse(source, mode="eval").body
    except SyntaxError as error:
        raise WrongCall(f"{source!r} is not a Python expression: {error.msg}.") from None
    except (RecursionError, MemoryError):  # the parser's word for the same
        raise WrongCall(_TOO_DEEP) from None


def as_name(source: str) -> str:
    """`source` in a form that `.attribute` and `[key]` can follow."""
    followed = expression(f"{source} .x") if _parses(f"{source} .x") else None
    return source if isinstance(followed, ast.Attribute) else f"({source})"


def target(source: str, scope: Scope) -> ParsedTarget:
    """What to run: a script with its arguments, a call that is left for the ranks to make, or a callable."""
    if is_script(source, scope):
        path, *argv = scope.words(source)
        return ParsedTarget(path, tuple(argv), source=source, form="script")
    node = expression(source)
    if not isinstance(node, ast.Call):
        return ParsedTarget(scope.evaluate(node), source=source)
    callee = scope.evaluate(node.func)
    args, kwargs = scope.evaluate(
        ast.Call(expression("lambda *args, **kwargs: (args, kwargs)"), node.args, node.keywords)
    )
    return ParsedTarget(callee, args, kwargs, source=source, form="call")


def _as_quoted(word: str) -> str:
    """With quotes in place of backslashes, and the home folder in place of a `~` that starts it or its value."""
    word = _QUOTED_OR_ESCAPED.sub(lambda found: found[1] or f"'{found[2]}'", word)
    return _HOME.sub(lambda found: found[1] + shlex.quote(os.path.expanduser(found[2])), word)


def _unquoted(word: str) -> str:
    return _QUOTED.sub(lambda quoted: quoted[0][1:-1], _as_quoted(word))


def _parses(source: str) -> bool:
    try:
        expression(source)
    except WrongCall:
        return False
    return True
