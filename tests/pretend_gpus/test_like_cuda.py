"""Pretend GPUs run what CUDA and NCCL run, and refuse what they refuse. Real GPUs take the same tables."""

import textwrap

import pytest
import torch
from gpus import is_simulated, two_gpus

import ddp_notebook as dn
from ddp_notebook._internals import torch_cuda

pytestmark = pytest.mark.slow
real = [pytest.mark.gpu, pytest.mark.skipif(is_simulated, reason="the simulator is no oracle for these")]

OPENING = """
import os, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
rank = int(os.environ["RANK"])
def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)
def draws(operation):
    before = torch.cuda.get_rng_state()
    operation()
    return not torch.equal(before, torch.cuda.get_rng_state())
heads, gapped, turned = [ones(1, 2, 8, 16).bfloat16()] * 3, ones(4, 4)[:, :2], torch.arange(8.0).cuda().view(2, 4).T
"""
# Each with the error that it raises, if any.
CUDA = {
    "checkpointing draws the same dropout again": """
        (x := ones(64, requires_grad=True)).retain_grad()
        (y := checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)).sum().backward()
        assert torch.equal(x.grad, 2 * y)""",
    "a device as a context": """
        with torch.device("cuda"):
            assert nn.Linear(2, 2).weight.is_cuda and torch.get_default_device().type == "cuda"
        assert torch.ones(1).is_cpu""",
    "a default device": """
        torch.set_default_device("cuda")
        try:
            with torch.device("meta"):
                assert torch.ones(1).is_meta
            nn.Linear(2, 2)(torch.randn(2) + ones(2)).sum().backward()
            assert torch.get_rng_state().is_cpu and torch.get_default_device().type == "cuda"
        finally:
            torch.set_default_device(None)""",
    "activations on the cpu": """
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            y = (x := ones(2, requires_grad=True)).exp().square()
        y.sum().backward()
        assert x.grad.is_cuda""",
    "hooks see the gpu": """
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.is_cuda) or t.detach(), lambda t: t):
            ones(2, requires_grad=True).exp()
        assert seen == [True]""",
    "attention by one kernel": "with sdpa_kernel(SDPBackend.CUDNN_ATTENTION): F.scaled_dot_product_attention(*heads)",
    "flash attention in float32": (
        "with sdpa_kernel(SDPBackend.FLASH_ATTENTION): F.scaled_dot_product_attention(*[ones(1, 2, 8, 16)] * 3)",
        "RuntimeError",
    ),
    "attention draws only for dropout": """
        assert [draws(lambda: F.scaled_dot_product_attention(*heads, dropout_p=p)) for p in (0, 0.1)] == [False, True]
        assert not draws(lambda: F.dropout(ones(2), training=False))""",
    "properties": "assert (gpu := torch.cuda.get_device_properties(0)).L2_cache_size > gpu.shared_memory_per_block > 0",
    "a misspelt property": ("torch.cuda.get_device_properties(0).total_mem", "AttributeError"),
    "old constructors": """
        assert torch.cuda.FloatTensor([1]).is_cuda and isinstance(ones(1), torch.cuda.FloatTensor)
        assert isinstance(torch.ones(1), torch.FloatTensor) and not isinstance(ones(1), torch.FloatTensor)
        assert torch.cuda.HalfTensor.dtype == torch.half
        assert ones(2)[torch.LongTensor([1])].type(torch.LongTensor).is_cpu""",
    "an old constructor's tensor": ("ones(2) * torch.FloatTensor([1, 2])", "RuntimeError"),
    "the oldest constructor's tensor": ("ones(2) * torch.Tensor([1, 2])", "RuntimeError"),
    "a generator of the cpu": ("torch.rand(2, device='cuda', generator=torch.Generator())", "RuntimeError"),
    "a convolution under autocast": """
        with torch.autocast("cuda"):
            output = (layer := nn.Conv2d(1, 1, 2).cuda())(ones(1, 1, 2, 2))
            assert output.dtype == (ones(2, 2) @ ones(2, 2)).dtype == torch.half and output.is_cuda
        output.sum().backward()
        assert layer.weight.grad.dtype == torch.float""",
    "a convolution of two types": ("nn.Conv2d(1, 1, 2).cuda()(ones(1, 1, 2, 2).half())", "RuntimeError"),
    "a wider product": "assert torch.mm(*[ones(16, 16).half()] * 2, out_dtype=torch.float).dtype == torch.float",
}
NCCL = {
    "a gather with a graph": "dist.all_gather_into_tensor(ones(4), ones(2, requires_grad=True) * 2)",
    "a list with a graph": "dist.all_gather([ones(2), ones(2)], ones(2, requires_grad=True) * 2)",
    "futures": """
        dist.reduce_scatter_tensor(part := ones(2), ones(4), async_op=True).get_future().wait()
        dist.all_gather_into_tensor(whole := ones(4), part, async_op=True).get_future().wait()
        (dist.irecv if rank else dist.isend)(mine := ones(1) + rank, 1 - rank).get_future().wait()
        assert (whole.tolist(), mine.item()) == ([2] * 4, 1)""",
    "waiting twice": "work = (dist.irecv if rank else dist.isend)(ones(1), 1 - rank); work.wait(); work.wait()",
    "a factor": """
        dist.all_reduce(total := ones(2), quarter := dist._make_nccl_premul_sum(0.25))
        dist.reduce_scatter_tensor(part := ones(1), whole := ones(2), quarter)
        assert (total.tolist(), part.item(), whole.tolist()) == ([0.5] * 2, 0.5, [1, 1])""",
    "a mean of integers": "dist.all_reduce(n := ones(1).long() + 3 * rank, dist.ReduceOp.AVG); assert n.item() == 2",
    "uneven parts": """
        dist.all_gather(parts := [ones(1), ones(2)], ones(rank + 1) * rank)
        dist.reduce_scatter(mine := ones(rank + 1), parts)
        assert mine.tolist() == [2 * rank] * (rank + 1)""",
    "fp8": """
        dist.all_gather_into_tensor(whole := ones(4).to(fp8 := torch.float8_e4m3fn), (ones(2) * rank).to(fp8))
        dist.broadcast(whole, 0)
        dist.all_reduce(whole)
        assert whole.float().tolist() == [0, 0, 2, 2]""",
    "coalescing": """
        with dist._coalescing_manager(device=ones(1).device, async_ops=True) as coalesced:
            dist.all_gather_into_tensor(a := ones(2), ones(1) * rank)
            dist.all_gather_into_tensor(b := ones(4), ones(2) * rank)
        coalesced.wait()
        with dist._coalescing_manager(device=ones(1).device):
            dist.broadcast(c := ones(1) + rank, 1, async_op=True)
        assert (a.tolist(), b.tolist(), c.item()) == ([0, 1], [0, 0, 1, 1], 2)""",
    "a batch of messages": """
        halves = [dist.P2POp(dist.isend, ones(1) * rank, 1 - rank), dist.P2POp(dist.irecv, got := ones(1), 1 - rank)]
        for work in dist.batch_isend_irecv(halves):
            work.wait()
        assert got.item() == 1 - rank""",
    "a message is its memory": """
        dist.recv(got := ones(4, 2), 0) if rank else dist.send(turned, 1)
        assert not rank or got.view(-1).tolist() == list(range(8))""",
    "options": """
        (options := dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)).config.max_ctas = 8
        dist.all_reduce(ones(1), group=dist.new_group(pg_options=options))""",
    "a split": "assert dist.split_group(split_ranks=[[0], [1]]).size() == 1",
    "a message with gaps": ("(dist.recv if rank else dist.send)(gapped, 1 - rank)", "ValueError"),
    "a sum with gaps": ("dist.all_reduce(gapped)", "ValueError"),
    "bits": ("dist.all_reduce(ones(2).int(), dist.ReduceOp.BOR)", "ValueError"),
    "short integers": ("dist.all_reduce(ones(2).short())", "TypeError"),
    "a mean of truths": ("dist.all_reduce(ones(2).bool(), dist.ReduceOp.AVG)", "TypeError"),
    "a cpu tensor with no backend named": ("dist.all_reduce(torch.ones(2))", "RuntimeError"),
}
if torch_cuda.is_new_nccl("nccl"):
    NCCL["a message is its memory"] = ("(dist.recv if rank else dist.send)(turned, 1 - rank)", "ValueError")
if hasattr(torch.distributed, "gather_single"):  # from torch 2.14
    NCCL["a gather into one tensor"] = """
        dist.gather_single(ones(2, requires_grad=True) * rank, None if rank else (whole := ones(2, 2)))
        assert rank or whole.tolist() == [[0, 0], [1, 1]]"""
SCRIPT = """
import os, torch, torch.distributed as dist
torch.cuda.set_device(gpu := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group(device_id=gpu)
for name, text in {cases!r}.items():
    try:
        exec({opening!r} + text, {{}})
        print(f"\\n{{name}}\\t\\t")
    except Exception as error:
        print(f"\\n{{name}}\\t{{type(error).__name__}}\\t{{error!r}}")
"""


def endings(table, folder, **options):
    cases = {name: textwrap.dedent(case if isinstance(case, str) else case[0]) for name, case in table.items()}
    (script := folder / "cases.py").write_text(SCRIPT.format(cases=cases, opening=OPENING))
    trial = dn.trial(str(script), watch=False, timeout=200, **options)
    assert trial.outcome == "finished", str(trial)
    return [{row[0]: row[1:] for row in (line.split("\t") for line in rank.log.split("\n"))} for rank in trial.ranks]


@pytest.fixture(scope="module", params=["pretend", pytest.param("cuda", marks=real)])
def on_one_gpu(request, tmp_path_factory):
    return endings(CUDA, tmp_path_factory.mktemp("cuda"), device=request.param, nprocs=1)


@pytest.fixture(scope="module", params=["pretend", pytest.param("cuda", marks=[*real, two_gpus])])
def on_two_gpus(request, tmp_path_factory):
    return endings(NCCL, tmp_path_factory.mktemp("nccl"), device=request.param, nprocs=2)


def check(ranks, name, case):
    for raised, message in (rank[name] for rank in ranks):
        assert raised == ("" if isinstance(case, str) else case[1]), message


@pytest.mark.parametrize("name", CUDA)
def test_an_operation_ends_as_on_cuda(on_one_gpu, name):
    check(on_one_gpu, name, CUDA[name])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch does not tell an operator's reduction")
@pytest.mark.parametrize("name", NCCL)
def test_a_collective_ends_as_on_nccl(on_two_gpus, name):
    check(on_two_gpus, name, NCCL[name])
