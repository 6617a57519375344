"""What a reproduction says to make Lightning do what a check or a trial did."""

import ast

from ddp_notebook._frameworks.base import Place, loaded
from ddp_notebook._frameworks.lightning import names
from ddp_notebook._results.origin import Mention, Origin, Words

_ON_REPLICAS = """

class Step(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, batch):
        step = self.module.training_step
        return step(batch, 0) if step.__code__.co_argcount > 2 else step(batch)


torch.nn.DataParallel(Step(({model}).cuda()))({batch})"""

_ON_RANKS = """\
from {package} import Trainer

(rows,), _ = share({batch})
trainer = Trainer({placement}, max_steps={steps}, limit_val_batches=0, use_distributed_sampler=False)
trainer.fit({model}, torch.utils.data.DataLoader([rows] * ({steps} + 1), batch_size=None))"""


def hyperparameters(target: Mention, operand: str) -> str:
    if not target.is_a(*names.types_with_hparams()):
        return ""
    return f"dict({operand}{'.lightning_module' * _is_trainer(target)}.hparams)"


def checkpoint(target: Mention, operand: str) -> str:
    return f'{operand}.save_checkpoint("checkpoint.pt")' if _is_trainer(target) else ""


def for_replicas(origin: Origin, words: Words) -> str:
    if origin.target.owner and _is_trainer(origin.target.owner) and len(words.args) > 1:
        return _ON_REPLICAS.format(model=words.args[0], batch=f"next(iter({words.args[1]}))")
    if names.package_among(origin.target.bases):
        return _ON_REPLICAS.format(model=words.target, batch=_batch(origin, words))
    return ""


def for_ranks(origin: Origin, words: Words, place: Place) -> str:
    from ddp_notebook._training.steps import STEPS

    if not (package := names.package_among(origin.target.bases)):
        return ""
    placement = ", ".join(f"{name}={value!r}" for name, value in _placement(place).items())
    batch = _batch(origin, words)
    return _ON_RANKS.format(package=package, placement=placement, model=words.target, batch=batch, steps=STEPS)


def spread(call: ast.Call, place: Place) -> None:
    placement = _placement(place)
    own = [k for k in call.keywords if k.arg == "strategy" and not _forks_or_spawns(k.value)]
    chosen = [ast.keyword(k, ast.Constant(v)) for k, v in placement.items() if not (own and k == "strategy")]
    call.keywords = [k for k in call.keywords if k.arg not in placement] + own + chosen


def _is_trainer(target: Mention) -> bool:
    return target.is_a(*loaded(names.TRAINERS))


def _placement(place: Place) -> dict[str, str | int]:
    accelerator = "gpu" if place.device.type == "cuda" else "cpu"
    return {"accelerator": accelerator, "devices": place.per_node, "num_nodes": place.nodes, "strategy": "ddp"}


def _forks_or_spawns(strategy: ast.expr) -> bool:
    return any(word in ast.unparse(strategy) for word in ("notebook", "fork", "spawn", "auto"))


def _batch(origin: Origin, words: Words) -> str:
    from ddp_notebook._frameworks.lightning.module import as_batch

    args = tuple(0 if argument.type_name == "int" else argument for argument in origin.args)
    (batch,), _ = as_batch((args, origin.kwargs))
    if origin.args:
        return words.args[0] if batch is args[0] else f"({', '.join(words.args)})"
    return words.kwargs.get("batch") or f"dict({words.arguments})"
