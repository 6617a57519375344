"""Makes up the answer to a GraphQL mutation that was not sent."""

import re
from typing import Any

_SKIPPED = re.compile(r"#.*|\([^()]*\)|@\w+|\.\.\.\s*(on\s+)?\w+")  # comments, arguments, directives and fragments


def blank_answer(mutation: str) -> dict[str, Any]:
    """It has the fields that were asked for, made up. One with a plural name is an empty list."""
    tokens = re.findall(r"\w+(?:\s*:\s*\w+)?|[{}]", _SKIPPED.sub("", mutation))
    inside: list[dict[str, Any]] = [{}]
    name = ""
    for token in tokens[tokens.index("{", tokens.index("mutation")) + 1 :]:
        if token == "}" and len(inside) == 1:
            break
        if token == "}":
            inside.pop()
        elif token == "{":
            inside.append({})
            inside[-2][name] = inside[-2][name] and inside[-1]
        else:
            name = token.partition(":")[0].strip()
            inside[-1][name] = [] if re.search("[^us]s$", name) else "diverted"
    return inside[0]
