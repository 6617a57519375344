"""For each kind of culprit, the patches to try, the least intrusive first.

A remedy writes into a `PatchDraft`, or raises `Cannot`. It need not be sure of success, since the proof decides.
"""

from collections.abc import Callable, Sequence

from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.mending.remedies import classes, data, last_resort, names, resources

Remedy = Callable[[PatchDraft, Culprit], None]

_BY_NAME = (names.alias, names.unpatch, classes.generic, names.replace, names.publish, names.unbind)
_BROKEN_CLASS = (classes.exception, classes.hashed_early, classes.plain_state)
_RESOURCE = (resources.make_again, resources.weak_reference, resources.spawn_context)
_LAST_RESORT = (last_resort.share, last_resort.leave_behind)

BY_KIND: dict[str, Sequence[Remedy]] = {
    "local-definition": _BY_NAME,
    "misnamed": _BY_NAME,
    "cell-definition": (names.publish,),
    "main-guard": (names.publish,),
    "redefined": (names.newer, names.publish, names.replace),
    "not-importable": (names.extend_path, names.publish),
    "unpicklable": (
        *_RESOURCE,
        data.equivalent,
        data.finite_iterator,
        data.yaml_name,
        data.script_module,
        classes.injected,
        classes.submodule,
        resources.library_internals,
        *_BROKEN_CLASS,
        *_LAST_RESORT,
    ),
    "failing-hook": (classes.parametrized, *_BROKEN_CLASS, *_RESOURCE, *_LAST_RESORT),
    "load-failure": (names.unbind, *_BROKEN_CLASS, *_RESOURCE, *_LAST_RESORT),
    "malformed": _BROKEN_CLASS,
    "reduce-cycle": _BROKEN_CLASS,
    "mutation": _BROKEN_CLASS,
    "run-time-state": (data.resolve, classes.plain_state),
    "too-deep": (data.far_end_first,),
    "non-leaf-tensor": (data.without_graph,),
    "temporary-tensor": (data.share_by_name,),
    "descriptor-limit": (data.share_by_name,),
    "bad-descriptor": (data.clone,),
    "retyped-view": (data.clone,),
    "refused-global": (data.allow,),
}
