"""Reads the folders of versions 0.1 and 0.2, whose notebooks hold no digests."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ddp_notebook._reproduce import documents

_BINDER = (
    r"channels:\n  - conda-forge\ndependencies:\n  - python=[\d.]+\n  - pytorch-cpu.*\n  - pip\n"
    r"(?:  - pip:\n(?:      - \S+==\S+\n)+)?"
)
_PICTURE = r"""(?s).*<g id="n0" class="node.*"""  # running the notebook drops its copy of the picture
_OPENING = r"(?s)# (.*?)\n\n(.*?)Run all cells\. The last one [^\n]*(.*)"
_ISSUE = (
    r"<!-- reproduction, version 1 -->\n\n## What happened\n\n{}\n\n## To reproduce\n\n"
    r"Run all cells of `reproduction.ipynb`\. The last one causes the failure\.\s*{}\s*{}\s*"
    r"## Findings\n\n(`{{3,}})text\n{}\n\1\n\n(?:## Traceback\n\n(`{{3,}})text\n(?:(?!\2).*\n)*\2\n\n)?"
    r"## Environment\n\n(?:\|.*\n)+(?:\n(?:- Warning: .*\n)+)?"
)


def digests(notebook: Mapping[str, Any], cells: Sequence[str], read: Callable[[str], str]) -> dict[str, str]:
    """The notebook holds a copy of the code, and most of the issue. The other files are known by their form."""
    written = (re.fullmatch(r'(?s)%%writefile "?(.*?)"?\n(.*)', cell) for cell in cells)
    found = {match[1]: documents.digest(match[2]) for match in written if match}
    ids = [cell.get("id") for cell, source in zip(notebook["cells"], cells, strict=True) if source.strip()]
    opening = re.fullmatch(_OPENING, cells[0])
    forms = {documents.PICTURE: _PICTURE, documents.BINDER: _BINDER, documents.GISTS_BINDER: _BINDER}
    if opening:
        stored = [each for each in notebook["cells"][-1].get("outputs", ()) if each["output_type"] == "display_data"]
        findings = re.escape("".join(stored[0]["data"]["text/plain"]).rstrip()) if stored else r"(?:(?!\1).*\n)*?.*"
        forms[documents.ISSUE] = _ISSUE.format(*(re.escape(part.strip()) for part in opening.groups()), findings)
        if ids == [f"cell-{number}" for number in range(len(ids))]:
            found[documents.NOTEBOOK] = documents.digest(*cells)
    return found | {
        name: documents.digest(read(name)) for name, form in forms.items() if re.fullmatch(form, read(name))
    }
