"""The files and the cell that start a trial's ranks again under torchrun."""

import ast
import dataclasses
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ddp_notebook import _frameworks
from ddp_notebook._frameworks.base import Place
from ddp_notebook._protocol import wire
from ddp_notebook._reproduce import assertions, effects, excerpts, slicing, snippets
from ddp_notebook._reproduce.history import Statement
from ddp_notebook._reproduce.program import Program, as_cells, call_of, module_of
from ddp_notebook._reproduce.subject import Subject
from ddp_notebook._results.origin import Origin
from ddp_notebook._results.trial import Trial
from ddp_notebook._training import steps
from ddp_notebook._trial import starts

SCRIPT, _ONE_PROCESS, _RESUMED = "repro_ranks.py", "repro_one_process.py", "repro_resumed.py"
_LEAST_SECONDS = 10
_AFTER_AN_EPOCH = ("stale-shuffle", "file-race", "unsynced-metric")  # which may have no sign in the first steps


@dataclass(frozen=True)
class RanksProgram:
    trial: Trial
    origin: Origin
    subject: Subject
    kept: Sequence[Statement]
    local_code: str  # the text of the user's modules

    def program(self) -> Program:
        trial, size = self.trial, len(self.trial.ranks)
        kind = next((finding.kind for finding in trial.findings), "")
        files = call_of(self.origin, self.subject)[0]
        if self._is_module:
            files[f"{snippets.TRAINING}.py"] = excerpts.training()
        if kind.endswith("-difference"):
            scripts, runs = self._two_runs(kind)
        else:
            scripts, runs = self._one_run(kind), snippets.ONE_RUN.format(ranks=size, script=SCRIPT)
        cpu_only = "" if self._on_gpu else ', "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"'
        gpus = size if trial.backend == "nccl" else int(self._on_gpu)
        launch = snippets.TORCHRUN.format(runs=runs, cpu_only=cpu_only)
        caveats = self._caveats(gpus, is_watched=bool(assertions.name_for(kind)) or kind.endswith("-difference"))
        return Program((launch,), files | scripts | self._seeding()[1], caveats, gpus, self._seconds)

    @property
    def _on_gpu(self) -> bool:
        return self.trial.device != "cpu"

    @property
    def _is_module(self) -> bool:
        return self.origin.target.is_a(torch.nn.Module)

    @property
    def _hangs(self) -> bool:
        return self.trial.outcome in ("deadlocked", "timed-out", "stopped")

    @property
    def _short_epoch(self) -> int:
        """Its batches, if a smoke test met the fault at the end of an epoch or later. Accelerate divides them."""
        trial, steps = self.trial, self.origin.steps
        if not steps or not trial.lived or self._is_module:
            return 0
        if trial.outcome == "finished":
            is_late = "epoch-end" in trial.lived and any(each.kind in _AFTER_AN_EPOCH for each in trial.findings[:1])
        else:
            is_late = trial.steps >= steps - 1
        return steps * len(trial.ranks) * is_late

    @property
    def _seconds(self) -> int:
        seconds = self.trial.seconds * (len(self.trial.ranks) if self._short_epoch else 1)
        return max(math.ceil(seconds * 2), _LEAST_SECONDS) if self._hangs else math.ceil(seconds * 10) + 120

    def _one_run(self, kind: str) -> dict[str, str]:
        assertion = "" if self._hangs else assertions.name_for(kind)
        is_bounded = self.trial.outcome == "finished" and not self._is_module
        bound = self.origin.steps + self._short_epoch if is_bounded and self.origin.steps else None
        watch = [f"{snippets.CHECKS}.shorten_epochs({self._short_epoch})"] if self._short_epoch else []
        watch += [f"rank_check = {snippets.CHECKS}.{assertion}()"] if assertion else []
        watch += [f"{snippets.CHECKS}.stop_after({bound}{', rank_check' * bool(assertion)})"] if bound else []
        files = {SCRIPT: self._script(len(self.trial.ranks), watch, "rank_check()\n" * bool(assertion))}
        needed = filter(None, [assertion, "stop_after" * bool(bound), "shorten_epochs" * bool(self._short_epoch)])
        return files | ({f"{snippets.CHECKS}.py": excerpts.checks(needed)} if watch else {})

    def _two_runs(self, kind: str) -> tuple[dict[str, str], str]:
        """A comparison's: the ranks and then one process, or an unbroken run and then a resumed one."""
        size, origin = len(self.trial.ranks), self.origin
        taken = origin.resume_at or 0
        second, second_size = (_RESUMED, size) if taken else (_ONE_PROCESS, 1)
        scripts = {}
        for name, ranks, skipped in ((SCRIPT, size, 0), (second, second_size, taken)):
            watch = [f"hold_against_first({kind!r}, is_first={name == SCRIPT}, first_step={skipped + 1})"]
            watch += [] if taken else [f"share_batches({size})"]
            watch += [f"hand_over_files({taken + 1}, is_first={name == SCRIPT})"] if origin.resumed else []
            watch += [f"stop_after({origin.steps - skipped})"] if origin.steps and not self._is_module else []
            watch = [f"{snippets.CHECKS}.{line}" for line in watch]
            watch += [self._breaking(taken, is_resumed=name == second)] if taken and not origin.resumed else []
            scripts[name] = (self._resumed() if name == _RESUMED else self)._script(ranks, watch, "")
        sharing = "hand_over_files" if origin.resumed else "share_batches"
        scripts[f"{snippets.CHECKS}.py"] = excerpts.checks(["hold_against_first", sharing, "stop_after"])
        return scripts, snippets.TWO_RUNS.format(ranks=size, script=SCRIPT, second_ranks=second_size, second=second)

    def _resumed(self) -> "RanksProgram":
        """With `resume_args` added."""
        origin, subject = self.origin.resumed or self.origin, self.subject.resumed or self.subject
        return dataclasses.replace(self, origin=origin, subject=subject)

    def _breaking(self, step: int, *, is_resumed: bool) -> str:
        files, run = call_of(self.origin, self.subject)
        code = "".join((*as_cells(self.kept), run, self.local_code, *files.values()))
        return _frameworks.ask(lambda each: each.source_for_resuming(code, step, is_resumed=is_resumed)) or ""

    def _script(self, ranks: int, watch: Sequence[str], verdict: str) -> str:
        origin, subject, on_gpu = self.origin, self.subject, self._on_gpu
        nodes = min(self.trial.nnodes, ranks)
        place = Place(torch.device("cuda" if on_gpu else "cpu"), True, ranks // nodes, nodes)
        files, run = call_of(origin, subject)
        if self._is_module:
            own = _frameworks.ask(lambda framework: framework.source_for_ranks(origin, subject.words, place))
            words = {"model": module_of(origin, subject), "arguments": subject.words.arguments}
            run = snippets.SHARE + (own or snippets.RANK_MODULE.format(**words, steps=origin.steps or steps.STEPS))
        code = "\n\n".join(as_cells([self._spread(statement, place) for statement in self.kept]))
        text = "".join((code, run, self.local_code, *files.values()))
        device = 'torch.device("cuda", local_rank % torch.cuda.device_count())' if on_gpu else 'torch.device("cpu")'
        if on_gpu and "init_process_group" in text:  # its choice of GPU and backend may be the fault
            group = snippets.OWN_GROUP_ON_GPUS
        else:
            group = snippets.GROUP.format(backend=wire.backends(self.trial.backend or "gloo"))
            group += snippets.OWN_GROUP * ("_process_group" in text)
            device += "\ntorch.cuda.set_device(rank_device)" * on_gpu
        group += snippets.OWN_RANKS * bool(origin.script and re.search(r"\b(spawn|start_processes)\(", text))
        machines = snippets.NODES.format(nodes=nodes, per_node=place.per_node) + snippets.GPUS_OF_A_NODE * on_gpu
        return snippets.RANK.format(
            group=machines * (nodes > 1) + group,
            watch="\n".join([f"\nimport {snippets.CHECKS}\n", *watch, ""]) if watch else "",
            code=code,
            device=device,
            seed=self._seeding()[0],
            seconds=self._seconds,
            run=run.rstrip(),
            verdict=verdict,
        )

    def _spread(self, statement: Statement, place: Place) -> Statement:
        """A trial turns a Trainer from the notebook into a DDP one. Under torchrun, its arguments have to say so."""
        if not isinstance(statement.node, (ast.Assign, ast.Expr)) or "Trainer" not in statement.text:
            return statement
        node = ast.parse(statement.text).body[0]
        for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
            built = slicing.resolve(effects.dotted(call.func), self.subject.namespace)
            framework = _frameworks.of_trainer(built) if isinstance(built, type) else None
            if framework and framework.spread(call, place):
                return Statement(statement.cell, ast.unparse(node), node, statement.dropped)
        return statement

    def _seeding(self) -> tuple[str, dict[str, str]]:
        """Code that gives a rank the random start that it had, and the file that this reads."""
        start = starts.start_of("r00000000" if self.trial.seed is None else self.trial.seed)
        if start.number is not None:
            return snippets.SEED_NUMBER.format(number=start.number), {}
        states = start.states
        seed = snippets.OWN_TORCH_SEED if states.torch_seed is None else states.torch_seed
        code = snippets.SEED_OWN.format(entropy=start.entropy, torch_seed=seed)
        setting = snippets.SEED_TORCH * bool(states.torch) + snippets.SEED_NUMPY * bool(states.numpy)
        setting += snippets.SEED_PYTHON * bool(states.python)
        if not setting:
            return code, {}
        saved = {
            "torch": states.torch,
            "numpy": json.loads(states.numpy or "0"),
            "python": json.loads(states.python or "0"),
        }
        return code + snippets.SEED_STATES + setting, {snippets.STATES: json.dumps(saved, separators=(",", ":"))}

    def _caveats(self, gpus: int, *, is_watched: bool) -> tuple[str, ...]:
        trial, caveats = self.trial, []
        if trial.outcome == "finished" and trial.findings:
            shows = (
                f"{snippets.CHECKS}.py watches for it" if is_watched else "the last cell shows only the ranks' output"
            )
            caveats.append(f"Plain torch raises nothing for this fault, so {shows}.")
        if trial.nnodes > 1:
            caveats.append(f"One machine plays the trial's {trial.nnodes}, with the variables that each would have.")
        elif any(rank.node for rank in trial.ranks):
            caveats.append("The trial ran on several machines, and this runs all of its ranks on one.")
        caveats += [f"It needs {gpus} GPU{'s' * (gpus > 1)}."] * self._on_gpu
        caveats += ["It was found on pretend ones."] * (trial.device == "pretend")
        return tuple(caveats)
