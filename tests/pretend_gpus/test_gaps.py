"""What cannot be pretended is our limit, and what would fail on real GPUs too is the user's."""

import inspect
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpus import join, no_gpu
from torch import nn
from trials import assert_healthy, only, run, values

from ddp_notebook._internals import operators
from ddp_notebook._pretend_gpus import gaps

pytestmark = [pytest.mark.slow, no_gpu]


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def with_cause():
    try:
        import xformers.ops  # noqa: F401
    except ImportError as error:
        raise ValueError("no attention") from error


def with_a_cuda_kernel():
    torch.library.custom_op(
        "mine::twice", lambda x: 2 * x, mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
    )
    return torch.ops.mine.twice(ones(1))


OURS = {
    "a kernel that only CUDA has": lambda: torch.cudnn_grid_sampler(ones(1, 1, 2, 2), ones(1, 2, 2, 2)),
    "the user's own kernel": with_a_cuda_kernel,
    "a type that the CPU's kernel lacks": lambda: nn.functional.avg_pool3d(ones(1, 2, 2, 2).half(), 2),
    "a name of CUDA builds": lambda: torch._C._cuda_getCompiledVersion() + torch.cuda.current_blas_handle(),
    "a package for CUDA": with_cause,
    "a program of the driver": lambda: __import__("subprocess").run(["/nowhere/nvidia-smi"]),
    "the host's memory": lambda: ones(2**45),
}
THEIRS = {
    "a file with a telling name": lambda: Path("triton_server.yaml").read_text(),
    "telling words": lambda: int("CUDA_HOME, libcuda.so, Triton"),
    "shapes": lambda: ones(2) @ ones(3),
    "a type that no kernel takes": lambda: ones(2).long().softmax(0),
    "a misspelt name": lambda: torch.cuda.is_availible(),
    "a wrong argument": lambda: torch.cuda.set_device("cpu"),
    "an ordinal": lambda: ones(1).cuda(9),
}


def test_an_error_is_judged_by_where_it_arose_and_on_what():
    def judge():
        verdicts = {}
        for name, attempt in (OURS | THEIRS).items():
            try:
                attempt()
            except Exception as error:
                verdicts[name] = gaps.is_a_gap(error)
        return verdicts

    assert values(run(judge, device="pretend", nprocs=1)) == [dict.fromkeys(OURS, True) | dict.fromkeys(THEIRS, False)]


def test_every_public_name_of_torchs_works_or_is_known_for_our_limit():
    def call_all():
        warnings.simplefilter("ignore")
        join()
        worked, blamed = 0, {}
        for module in (torch.cuda, torch.accelerator, torch.backends.cuda, dist):
            for name in (name for name in dir(module) if not name.startswith("_")):
                function = getattr(module, name)
                is_a_question = module is not dist or name.startswith(("get_", "is_"))
                try:
                    inspect.signature(function).bind()
                except (TypeError, ValueError):  # it takes arguments, or is no function
                    continue
                try:
                    worked += (
                        is_a_question
                        and function.__module__.startswith(("torch", "ddp_notebook"))
                        and function() is not function
                    )
                except Exception as error:
                    if not gaps.is_a_gap(error):
                        blamed[name] = repr(error)
        return worked > 100, blamed

    assert values(run(call_all, device="pretend", nprocs=1)) == [(True, {})]


def test_every_operator_of_c10d_is_held_to_nccls_rules():
    def call_all():
        join()
        made = {"Tensor": lambda: torch.ones(1), "int": int, "bool": bool, "List[int]": list}
        made |= {"List[Tensor]": lambda: [torch.ones(1)], "List[List[Tensor]]": lambda: [[torch.ones(1)]]}
        made |= {"ProcessGroup": dist.group.WORLD.boxed, "ReduceOp": dist.ReduceOp(dist.ReduceOp.SUM).boxed}
        passed = []
        for name, (operator, _) in operators.collectives().items():
            kinds = [str(parameter.type).rpartition(".")[2] for parameter in operator._schema.arguments]
            try:
                operator(*(made.get(kind, lambda: None)() for kind in kinds))
                passed.append(name)
            except RuntimeError as error:
                passed += [name] * ("device type cpu" not in str(error))
        return len(operators.collectives()) >= 20, sorted(passed)

    if not hasattr(dist.ReduceOp, "boxed"):
        pytest.skip("this torch cannot box a reduction")
    assert values(run(call_all, device="pretend", nprocs=1, watch=False)) == [(True, ["barrier", "monitored_barrier_"])]


def test_an_isend_before_a_recv_on_both_ranks_deadlocks_and_the_fix_is_a_batch():
    def swap(rank):
        join()
        sending = dist.isend(ones(1), 1 - rank)
        dist.recv(ones(1), 1 - rank)
        sending.wait()

    assert "batch_isend_irecv" in only(run(swap, device="pretend"), "collective-mismatch").fix


DEMANDS = {
    "a move to an ordinal": lambda rank: torch.ones(1).to(rank),
    "a share of the GPUs": lambda rank: rank % torch.cuda.device_count(),
    "an old constructor": lambda rank: torch.cuda.FloatTensor(1),
    "a package for GPUs": lambda rank: __import__("apex.optimizers"),
    "a choice of GPU": lambda rank: torch.cuda.set_device(rank),
    "a layer for GPUs": lambda rank: nn.parallel.DistributedDataParallel(
        nn.SyncBatchNorm(1).to("cuda" if torch.cuda.is_available() else "cpu")
    ),
}


@pytest.mark.parametrize("name", DEMANDS)
def test_code_that_cannot_do_without_gpus_gets_pretend_ones(name):
    assert values(run(lambda rank: (DEMANDS[name](rank), torch.cuda.is_available())[1], device="auto")) == [True, True]


def test_an_error_about_gpus_is_no_demand_and_the_note_names_the_branch():
    def fail():
        torch.cuda.is_available()
        raise ValueError("Torch not compiled with CUDA enabled: bf16 needs a GPU")

    trial = run(fail, device="auto")
    assert (only(trial, "exception").raised, trial.ranks[0].device) == ("ValueError", "cpu")
    assert any("GPU branch was not tried" in note for note in trial.notes)


def test_a_script_that_chooses_its_device_takes_its_gpu_branch(folder):
    Path("train.py").write_text("import torch\nprint('cuda' if torch.cuda.is_available() else 'cpu')")
    assert [run("train.py", device=device).ranks[1].log for device in ("auto", "cpu")] == ["cuda\n", "cpu\n"]


def test_fused_kernels_have_plain_equals_and_a_note_says_so():
    def train():
        from apex.normalization import FusedLayerNorm
        from apex.optimizers import FusedAdam
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        for decoupled, plain in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):
            norms, rows = (FusedLayerNorm(4).cuda(), nn.LayerNorm(4).cuda()), torch.randn(3, 4).cuda()
            fused = FusedAdam(norms[0].parameters(), 0.1, adam_w_mode=decoupled, weight_decay=0.1)
            for norm, optimizer in zip(
                norms * 3, (fused, plain(norms[1].parameters(), 0.1, weight_decay=0.1)) * 3, strict=True
            ):
                optimizer.zero_grad()
                norm(rows).pow(3).sum().backward()
                optimizer.step()
            torch.testing.assert_close(*(norm.weight for norm in norms))
        q, ends = torch.randn(2, 5, 2, 8).cuda().bfloat16(), torch.tensor([0, 5, 10]).cuda()
        expected = nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
        ragged = flash_attn_varlen_func(*[q.flatten(0, 1)] * 3, ends, ends, 5, 5, causal=True).view(q.shape)
        last = flash_attn_func(q[:, -1:], q, q, causal=True)
        got = flash_attn_func(q, q, q, causal=True), ragged, last
        torch.testing.assert_close(got, (expected, expected, expected[:, -1:]), atol=0.02, rtol=0.02)

    assert_healthy(trial := run(train, device="pretend", nprocs=1))
    assert any("stood in for flash_attn" in note for note in trial.notes)


def test_flex_attention_gives_what_torchs_own_gives_and_trains():
    from torch.nn.attention import flex_attention as flex

    q, k, documents = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.tensor([0, 0, 0, 1, 1, 1])

    def attend(q, k, documents):
        def mask(b, h, i, j):
            return (documents[i] == documents[j]) & (i > j)

        blocks = flex.create_block_mask(mask, None, None, 6, 6, q.device)
        return flex.flex_attention(q, k, k, lambda score, b, h, i, j: score + h * (i - j), blocks, enable_gqa=True)

    def train():
        (output := attend(mine := q.cuda().requires_grad_(), k.cuda(), documents.cuda())).sum().backward()
        return output.detach(), bool(mine.grad.isfinite().all())

    [(output, is_finite)] = values(run(train, device="pretend", nprocs=1))
    torch.testing.assert_close((output, is_finite), (attend(q, k, documents), True))


CHOICES = {
    "accelerate": ("accelerate.Accelerator({}).device", "cpu=True"),
    "lightning": ("lightning.Trainer(barebones=True, {}).strategy.root_device", "accelerator='cpu', devices=2"),
    "transformers": ("transformers.TrainingArguments('out', {}).device", "use_cpu=True"),
}


@pytest.mark.parametrize("library", CHOICES)
def test_a_script_that_lets_a_library_choose_gets_gpus_unless_it_names_the_cpu(folder, library):
    pytest.importorskip(library)
    choice, on_the_cpu = CHOICES[library]
    for options, device, expected in (("", "pretend", "cuda:1"), (on_the_cpu, "cpu", "cpu")):
        Path("train.py").write_text(f"import {library}\nprint('chose', {choice.format(options)})")
        trial = run("train.py", device="auto")
        assert (trial.ok, trial.device, f"chose {expected}" in trial.ranks[1].log) == (True, device, True), str(trial)


def test_a_function_that_lets_a_library_choose_keeps_the_cpu_and_a_note_says_so():
    accelerate = pytest.importorskip("accelerate")
    trial = run(lambda: accelerate.Accelerator().device.type, device="auto")
    assert values(trial) == ["cpu", "cpu"]
    assert any("GPU branch was not tried" in note for note in trial.notes)
