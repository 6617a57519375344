"""Crashes, and what the check could not decide."""

from ddp_notebook._check.advice.case import Advice, Case, code, titled
from ddp_notebook._check.objects import definitions

_LONGER = "Check one branch at a time, or allow longer, as with --timeout 600."


def _accident(case: Case, what: str, fix: str) -> Advice:
    loading = case.fault.stage == "load"
    hook = definitions.users_method(
        type(case.source), *(("__setstate__", "__new__") if loading else ()), *definitions.HOOKS
    )
    why = f"While it was being {'loaded' if loading else 'serialized'}, {what}"
    if hook:
        why += f" Look at its {titled(hook)}."
    return Advice(why, fix, (hook and definitions.locate(hook),))


def _crash(case: Case) -> Advice:
    what = f"the process {case.fault.error}. Really sending it would end your kernel or a rank."
    return _accident(case, what, "Create it inside the rank, and send the object without it.")


def _hang(case: Case) -> Advice:
    what = f"it {case.fault.error}. It may hang, be slow, or wait for a lock or thread that the check's process lacks."
    return _accident(case, what, "If it is only slow, raise the timeout. Otherwise send the object without it.")


def _endless(case: Case) -> Advice:
    return _accident(
        case,
        f"the check stopped it: {case.fault.error.replace('took', 'it took')}.",
        "Give it a finite state, or send the object without it.",
    )


def _out_of_time(case: Case) -> Advice:
    why = f"The time ran out after {case.fault.error}. The rest is unchecked."
    return Advice(why, _LONGER)


def _no_answer(case: Case) -> Advice:
    return Advice(case.fault.error, _LONGER)


def _not_loaded(case: Case) -> Advice:
    why = "Your own code rebuilds it, and without fork the check does not run that code."
    fix = "Try it yourself, if a copy does no harm:" + code(case.transport.by_hand.format(case.path))
    return Advice(why, fix, (definitions.locate(type(case.source)),))


def _cut_off(case: Case) -> Advice:
    why = (
        f"Its {case.fault.function} talks over a pipe or a socket of this process. The check lets nothing through, "
        f"and it then raised {case.fault.error}"
    )
    return Advice(why, "Try it yourself, if that does no harm:" + code(case.transport.by_hand.format(case.path)))


def _unavailable(case: Case) -> Advice:
    why, _, fix = case.fault.error.partition(". ")
    return Advice(why.rstrip(".") + ".", fix or f"Try the real {case.transport.name} on a small copy.")


ADVISERS = {
    "crash": _crash,
    "hang": _hang,
    "endless": _endless,
    "out-of-time": _out_of_time,
    "no-answer": _no_answer,
    "not-loaded": _not_loaded,
    "cut-off": _cut_off,
    "unavailable": _unavailable,
}
