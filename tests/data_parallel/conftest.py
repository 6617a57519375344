from types import SimpleNamespace

import cloudpickle
import pytest
import trials


@pytest.fixture
def run(request):
    """Tries a target under DataParallel."""

    def start(target, args=(), kwargs=None, *, strategy="dp", replicas=2, device="cpu"):
        trial = trials.run(target, *args, kwargs=kwargs, strategy=strategy, nprocs=replicas, device=device)
        logs = {rank.rank: rank.log for rank in trial.ranks}
        return SimpleNamespace(findings=list(trial.findings), notes=trial.notes, logs=logs, value=trial.ranks[0].value)

    cloudpickle.register_pickle_by_value(request.module)
    yield start
    cloudpickle.unregister_pickle_by_value(request.module)
