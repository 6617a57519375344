"""The private names of others that the package leans on, each with what it serves. None is used except through here."""

from ddp_notebook._internals.lookup import Name

# Autograd.
RUN_BACKWARD = Name("torch.autograd:_engine_run_backward", "seeing backward passes")


def every() -> dict[str, Name]:
    return {key: name for key, name in globals().items() if isinstance(name, Name)}
