"""Reads from Python's syntax tree which names each literal is bound to, however its statement is laid out."""

import ast
import functools
import io
import itertools
import re
import textwrap
import tokenize
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SHORT_NUMBER = 4  # digits; such a number is never taken for a secret
_LONGEST_STATEMENT = 60  # lines, in a text that is not Python as a whole
_MOST_ERRORS = 8
_STRING = re.compile(r"""#.*|(\"{3}|'{3}|["'])((?s:\\.|.)*?)\1""")
_TAKES_A_NAME = re.compile(r"(?i)get|set|env|put|pop|header|define|option|config|param")
_LOGS_IN = re.compile(r"(?i)(?:auth|authenticate|log_?in|sign_?in|cred(?:ential)?s?)$")
_HOLDS_ITS_ARGUMENT = re.compile(r"str|bytes|list|tuple|(?:frozen)?set|dict|Secret\w*|Field|Option|b64decode")
_VALUES = ("default", "default_factory", "const", "fallback", "value")  # they stand for what their holder names
_NAMES = ("name", "key", "dest", "envvar")


class Label(NamedTuple):
    name: str  # `connect#2` is the third argument of `connect`
    is_sure: bool = True  # if not, the value may just as well be an argument of what makes the named thing
    is_outer: bool = False  # it names a mapping that holds the value


Labels = tuple[Label, ...]


class Literal(NamedTuple):
    value: str  # with `{}` for each computed part
    labels: Labels
    node: ast.expr

    @property
    def is_number(self) -> bool:
        return _is_number(self.node)


@dataclass
class Code:
    text: str
    literals: list[Literal] = field(default_factory=list)
    flows: list[tuple[str, Label]] = field(default_factory=list)  # `login(password=word)`: word goes to password
    comments: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)  # each list of strings, as a shell would spell it
    words: set[str] = field(default_factory=set)  # its names

    def written(self, literal: Literal) -> list[str]:
        """What stands between the quotes of each of its parts."""
        node = literal.node
        *first, last = self._lines[node.lineno - 1 : node.end_lineno]
        source = b"".join([*first, last[: node.end_col_offset]])[node.col_offset :].decode()
        return [match[2] for match in _STRING.finditer(source) if match[2]]

    @functools.cached_property
    def _lines(self) -> list[bytes]:
        return self.text.encode().splitlines(keepends=True)

    def changed(self, change: Callable[[str], str]) -> str:
        """With only its strings, comments and long numbers changed, so that it stays the same program."""
        starts = [0, *itertools.accumulate(map(len, io.StringIO(self.text)))]
        pieces, done = [], 0
        for token in _tokens(self.text):
            kind = tokenize.tok_name[token.type]
            if kind in ("STRING", "COMMENT", "NUMBER", "FSTRING_MIDDLE", "TSTRING_MIDDLE"):
                start, end = (starts[line - 1] + column for line, column in (token.start, token.end))
                if kind == "STRING" and (quoted := _STRING.search(self.text, start, end)):
                    start, end = quoted.span(2)
                old = self.text[start:end]
                if (kind != "NUMBER" or len(old) > SHORT_NUMBER) and (new := change(old)) != old:
                    pieces += [self.text[done:start], f'"{new}"' if kind == "NUMBER" else new]
                    done = end
        return "".join(pieces) + self.text[done:]


def read(text: str) -> Code | None:
    """None if it is not Python."""
    try:
        _BindingsReader(code := Code(text)).visit(_parse(text), ())
        code.comments = _comments(text)
    except (SyntaxError, tokenize.TokenError, ValueError, RecursionError, MemoryError):
        return None
    return code


def read_parts(text: str) -> Iterator[Code]:
    """The statements with literals in any text: a traceback, a comment, JSON, or a script with a syntax error."""
    if "'" not in text and '"' not in text:
        return
    lines, start = textwrap.dedent(text).splitlines(), 0
    if len(lines) > 1 and (code := read(_without_errors(list(lines)))):
        yield code
        return
    while start < len(lines):
        statement, code = "", None
        for line in lines[start : start + _LONGEST_STATEMENT]:
            statement = f"{statement}\n{line}" if statement else line.strip().removeprefix(">>> ")
            bare = _STRING.sub("", statement).rstrip()
            if sum(map(bare.count, "([{")) <= sum(map(bare.count, ")]}")) and not bare.endswith("\\"):
                if "'" in statement or '"' in statement:
                    code = read(statement + "\n pass" * bare.endswith(":"))
                break
        start += statement.count("\n") + 1 if code else 1
        if code:
            yield code


class _BindingsReader:
    """Hands each name down to the expressions whose value it may get."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._returned: Labels = ()
        self._class: Labels = ()  # whose body this is

    def visit(self, node: ast.AST | None, labels: Labels) -> None:
        if node is None:
            return
        self._code.words.update(v for name, v in ast.iter_fields(node) if isinstance(v, str) and name != "value")
        if isinstance(node, ast.expr) and (text := _text(node)) is not None:
            self._code.literals.append(Literal(text, labels, node))
            for part in _parts(node):
                if not isinstance(part, ast.Constant):
                    self.visit(part, _unsure(labels))
        elif isinstance(node, ast.expr):
            self._expression(node, labels)
        else:
            self._statement(node)

    def _statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                self._bind(targets, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.AugAssign(target=target, value=value):
                self._bind([target], value)
                self._rest(node, target, value)
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                for item in getattr(value, "elts", [value]):
                    self._bind([target], item)
                self._rest(node, target, value)
            case ast.withitem(value, ast.expr() as target):
                self._bind([target], value)
            case ast.Return(value):
                self.visit(value, self._returned)
            case ast.arguments():
                positional = [*node.posonlyargs, *node.args][::-1]
                pairs = [*zip(positional, node.defaults[::-1], strict=False)]
                for parameter, default in [*pairs, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]:
                    self.visit(default, (Label(parameter.arg),))
                self._rest(node, *node.defaults, *node.kw_defaults)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._code.flows += [(f"{node.name}#{n}", Label(name)) for n, name in enumerate(_parameters(node))]
                outer, is_class = (self._returned, self._class), isinstance(node, ast.ClassDef)
                self._returned, self._class = (Label(node.name),), (Label(node.name, is_outer=True),) * is_class
                self._rest(node)
                self._returned, self._class = outer
            case _:
                self._rest(node)

    def _expression(self, node: ast.expr, labels: Labels) -> None:
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                self._code.flows += [(name, label) for label in labels]
                self._rest(node)
            case ast.NamedExpr(target, value):
                self.visit(value, (*labels, *_names(target)))
                self.visit(target, ())
            case ast.BoolOp(values=values):  # `os.getenv("PASSWORD") or "default"`
                for index, value in enumerate(values):
                    self.visit(value, (*labels, *(label for other in values[:index] for label in _names(other))))
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                self.visit(left, _names(right))
                self.visit(right, _names(left))
            case ast.IfExp(test, body, orelse):
                self.visit(test, ())
                self.visit(body, labels)
                self.visit(orelse, labels)
            case ast.Lambda(body=part) | ast.Starred(part) | ast.Await(part) | ast.Subscript(part):
                self.visit(part, labels if not isinstance(part, (ast.Name, ast.Attribute)) else ())
                self._rest(node, part)
            case ast.BinOp(left, _, right):
                self.visit(left, labels)
                self.visit(right, labels)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                self._items(items, labels, "")
                if any((_text(item) or "").startswith("-") for item in items):
                    self._code.commands.append(" ".join(_text(item) or "{}" for item in items))
            case ast.Dict(keys, values):
                self._entries([_text(key) if key else None for key in keys], values, labels, ())
                self._rest(node, *values)
            case ast.Call():
                self._call(node, labels)
            case _:
                self._rest(node)

    def _rest(self, node: ast.AST, *done: ast.AST | None) -> None:
        skipped = set(map(id, done))
        for child in ast.iter_child_nodes(node):
            if id(child) not in skipped:
                self.visit(child, ())

    def _bind(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        names, values = getattr(targets[0], "elts", None), getattr(value, "elts", None)
        if len(targets) == 1 and names and values:
            star = next((n for n, name in enumerate(names) if isinstance(name, ast.Starred)), len(names))
            for index, item in enumerate(values):
                from_the_end = len(names) - len(values) + index
                self._bind([names[min(index if index < star else max(star, from_the_end), len(names) - 1)]], item)
            return
        self.visit(value, (*(label for target in targets for label in _names(target)), *self._class))
        for target in targets:
            self.visit(target, ())

    def _call(self, node: ast.Call, labels: Labels) -> None:
        callee, receiver = _callee(node), getattr(node.func, "value", None)
        self._code.words.add(callee)
        if isinstance(node.func, ast.Attribute):  # `"text".encode()` is the text, and `keys.append(x)` holds x
            self.visit(receiver, () if isinstance(receiver, ast.Name) else labels)
        else:
            self.visit(node.func, ())
        held = _names(receiver) if callee in ("append", "add", "extend", "insert", "update") else ()
        setting = (Label(callee, is_sure=len(node.args) == 1),) if re.match(r"set|with", callee) else ()
        if callee == "zip" and len(node.args) == 2:
            for key, value in zip(*(getattr(part, "elts", ()) for part in node.args), strict=False):
                self.visit(value, (Label(_text(key) or ""),))
        is_plain = _HOLDS_ITS_ARGUMENT.fullmatch(callee)
        self._items(node.args, (*(labels if is_plain else _unsure(labels)), *held, *setting), callee)
        given = tuple(Label(text) for part in node.args[:2] if (text := _text(part)) and not _is_number(part))
        keywords = [each.arg for each in node.keywords]
        self._code.words.update(filter(None, keywords))
        holders = (*labels, *held) if callee in ("dict", "update") else ()
        if _LOGS_IN.search(callee):
            keywords = [f"access_{name}" if name in ("key", "token") else name for name in keywords]
        self._entries(keywords, [each.value for each in node.keywords], holders, (*labels, *given))

    def _items(self, items: Sequence[ast.expr], labels: Labels, callee: str) -> None:
        """A string may name the item after it: `["--password", x]`, `getenv("PASSWORD", x)`."""
        is_login = _LOGS_IN.search(callee) or (len(items) == 2 and any(_LOGS_IN.search(x.name) for x in labels[:1]))
        before = ""
        for index, item in enumerate(items):
            text, own = _text(item) or "", labels
            if is_login:  # a user and their password, or a token alone
                own = (Label("password", is_sure=index == 1),)
            elif index == 1 and callee in ("get", "getenv", "pop", "setdefault"):
                own = tuple(label._replace(is_sure=bool(text)) for label in labels)
            if before and not text.startswith("-"):
                is_pair = len(items) == 2 and not callee and bool(re.search(r"[A-Z]", before))
                own += (Label(before, before[0] == "-" or is_pair or bool(_TAKES_A_NAME.search(callee))),)
            if callee:
                own += (Label(f"{callee}#{index}"),)
            if index >= 2 and re.search(r"(?i)connect|client|ftp|redis", callee):  # a host, a user and a password
                own += (Label("password", is_sure=False),)
            if isinstance(item, ast.Tuple) and len(item.elts) == 2 and _text(item.elts[1]):  # in a list of pairs
                self.visit(item.elts[1], (Label(_text(item.elts[0]) or ""),))
            self.visit(item, own)
            before = text if re.fullmatch(r"[\w.-]+", text) else ""

    def _entries(self, keys: Sequence[str | None], values: Sequence[ast.expr], holders: Labels, named: Labels) -> None:
        """One entry may name another: `{"name": "PASSWORD", "value": x}`."""
        entries = list(zip(keys, values, strict=True))
        named += tuple(Label(text) for key, value in entries if key in _NAMES and (text := _text(value)))
        outer = tuple(label._replace(is_outer=True) for label in holders)
        for key, value in entries:
            self.visit(value, (*[Label(key or "")] * bool(key), *(named if key in _VALUES else ()), *outer))


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _without_errors(lines: list[str]) -> str:
    """A few lines that are no Python become comments, which are then read by themselves."""
    for _ in range(min(_MOST_ERRORS, len(lines) // 2) + 1):
        text = "\n".join(lines)
        try:
            _parse(text)
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            lines[at] = re.sub(r"^(\s*)", r"\1pass  # ", lines[at])
        except (ValueError, RecursionError, MemoryError):
            break
        else:
            break
    return text


def _tokens(text: str) -> Iterator[tokenize.TokenInfo]:
    return tokenize.generate_tokens(io.StringIO(text).readline)


def _comments(text: str) -> list[str]:
    """Those on neighbouring lines together, since they may be a statement that is commented out."""
    found = [token for token in _tokens(text) if token.type == tokenize.COMMENT]
    blocks = itertools.groupby(enumerate(found), lambda entry: entry[1].start[0] - entry[0])
    return ["\n".join(token.string.lstrip("#") for _, token in block) for _, block in blocks]


def _parts(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [*_parts(node.left), *_parts(node.right)]
    if isinstance(node, ast.JoinedStr):
        return [part.value if isinstance(part, ast.FormattedValue) else part for part in node.values]
    return [node]


def _text(node: ast.expr) -> str | None:
    """Of a string, however it is put together, or of a whole number."""
    if _is_number(node):
        return str(ast.literal_eval(node))
    values = [part.value if isinstance(part, ast.Constant) else None for part in _parts(node)]
    texts = [value.decode("latin-1") if isinstance(value, bytes) else value for value in values]
    if not any(isinstance(text, str) for text in texts):
        return None
    return "".join(text if isinstance(text, str) else "{}" for text in texts)


def _is_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def _names(node: ast.AST | None) -> Labels:
    """What a variable, an attribute, an item or a look-up is called."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return (Label(name),)
        case ast.Subscript(holder, key):
            name = "" if _is_number(key) else _text(key) or ""
            return (*[Label(name)] * bool(name), *(x._replace(is_outer=bool(name)) for x in _names(holder)))
        case ast.Call(args=[first, *_]) if name := _text(first) or "":
            return (Label(name),)
        case ast.Starred(part):
            return _names(part)
        case ast.Tuple(parts) | ast.List(parts):
            return _unsure(tuple(label for part in parts for label in _names(part)))
    return ()


def _unsure(labels: Labels) -> Labels:
    return tuple(label._replace(is_sure=False) for label in labels)


def _callee(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", None) or "?"


def _parameters(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> list[str]:
    if not isinstance(node, ast.ClassDef):
        return [each.arg for each in (*node.args.posonlyargs, *node.args.args) if each.arg not in ("self", "cls")]
    makers = (part for part in node.body if isinstance(part, ast.FunctionDef) and part.name == "__init__")
    fields = [ast.unparse(part.target) for part in node.body if isinstance(part, ast.AnnAssign)]
    return next(map(_parameters, makers), fields)
