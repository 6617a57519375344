"""What an estimate can follow, what it cannot, and what it leaves behind."""

import dataclasses
import os
import textwrap

import pytest
import torch
from large_models import stack

import ddp_notebook as dn
from ddp_notebook import _cli
from ddp_notebook._estimate import largest

OPENING = """import os, torch, torch.distributed as dist, large_models
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = large_models.stack(512, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    (loss := model(torch.randn(256, 512, device="cuda")).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
"""


def estimate(body, opening=OPENING, **options):
    with open("train.py", "w") as file:
        file.write(opening + textwrap.dedent(body))
    return dn.estimate("train.py", **{"timeout": 200} | options)


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_groups_that_do_not_divide_512_ranks_are_the_users_error():
    result = estimate("dist.new_subgroups(6)", nnodes=64)
    assert kinds(result) == ["exception"]
    assert result.findings[0].locations[0].source.startswith("dist.new_subgroups")


def test_a_flag_that_the_script_refuses_is_the_users_error_and_its_log_is_shown():
    result = estimate("import argparse; argparse.ArgumentParser().parse_args()", "", args=["--batchsize"], nprocs=1)
    assert (kinds(result), result._unwatched) == (["killed"], ())
    assert "unrecognized arguments: --batchsize" in str(result)


def test_a_rank_that_crashes_in_native_code_is_not_blamed():
    assert kinds(estimate("import os; os.abort()", "", nprocs=1)) == ["undecided"]


def test_a_search_that_is_stopped_names_no_largest_value():
    fits = estimate("for _ in range(9): step()", nprocs=1, gpu=24)
    runs = [fits, dataclasses.replace(fits, _fits=False)]
    result = largest.search(largest.Knob("size", 4, None), lambda _: runs.pop(0), is_stopped=lambda: not runs)
    assert (result.largest, kinds(result)) == (None, ["undecided"])


def test_the_last_rank_of_many_gets_no_file():
    result = estimate("for file in list(range(48))[rank::world_size] * 4: step()", nnodes=8)
    assert (kinds(result), result.findings[0].ranks) == (["nothing-ran"], (63,))


def test_a_global_batch_that_leaves_the_last_rank_no_sample_is_found():
    body = """
        share = torch.randn(48, 512, device="cuda")[rank::world_size]
        while True:
            model(share).sum().backward()
            optimizer.step()"""
    result = estimate(body, nnodes=8)
    assert (kinds(result), result.findings[0].ranks) == (["nothing-ran"], (63,))


def test_what_the_first_rank_broadcasts_and_writes_reaches_the_last():
    body = """
        if not rank:
            open("made.txt", "w").write("yes")
        dist.barrier()
        dist.broadcast_object_list(told := [None if rank else {"steps": 2}])
        assert open("made.txt").read() == "yes"
        for _ in range(told[0]["steps"]):
            step()"""
    estimate(body).assert_ok()
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("assert step().item() < 0.5", "undecided"),
        ("model[0].up.weight.unique()", "undecided"),
        ("if not rank: dist.barrier()", "undecided"),
        ("model(torch.randn(256, 511, device='cuda'))", "exception"),
    ],
)
def test_a_failure_is_the_users_only_if_no_made_up_value_can_have_caused_it(body, kind):
    result = estimate(body, nprocs=2)
    assert (kinds(result), result.ok) == ([kind], False)


def test_an_initialiser_that_draws_until_its_values_are_in_range_ends():
    estimate("torch.nn.init.trunc_normal_(model[0].up.weight, 0, 0.02, -0.04, 0.04)\nstep()", nprocs=1).assert_ok()


def test_code_that_stays_on_the_cpu_is_not_said_to_fit():
    assert kinds(dn.estimate(lambda: stack(512, 1)(torch.ones(1, 512)).sum().backward(), nprocs=1)) == ["undecided"]


def test_an_endless_wait_is_undecided_at_its_line():
    result = estimate("while step().item() > 0.5:\n    import time; time.sleep(99)", nprocs=1, timeout=2)
    assert kinds(result) == ["undecided"]


@pytest.mark.slow
def test_a_checkpoint_larger_than_memory_is_saved_and_loaded_without_its_weights():
    body = """
        torch.save({"weights": torch.empty(2**20, 2**16), "epoch": torch.tensor(3)}, "huge.pt")
        assert os.path.getsize("huge.pt") < 2**20
        loaded = torch.load("huge.pt", map_location="cuda")
        assert loaded["epoch"].item() == 3
        step()"""
    result = estimate(body, nprocs=1)
    assert result.ok, result
    assert result.peak == pytest.approx(2**38, rel=0.001)


@pytest.mark.slow
def test_a_script_that_spawns_its_ranks():
    body = """
        import os, torch, large_models
        def work(rank, world_size):
            torch.cuda.set_device(rank)
            torch.distributed.init_process_group("nccl", "tcp://127.0.0.1:29511", rank=rank, world_size=world_size)
            large_models.train("ddp", 512, 2, steps=2)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, (count := torch.cuda.device_count(),), nprocs=count)"""
    result = estimate(body, opening="")
    assert result.ok, result
    assert result.traffic == pytest.approx(result.parts["parameters"], rel=0.01)


def test_waits_for_each_layer_and_tiny_collectives_are_named():
    body = """
        for layer in model.modules():
            layer.register_forward_hook(lambda layer, given, output: print(output.max().item()))
        while True:
            loss = step().detach()
            for _ in range(120):
                dist.all_reduce(loss)"""
    result = estimate(body, nprocs=2)
    assert result.ok, result
    assert "waits for the GPU 9 times" in result.notes[0]
    assert "120 small collectives" in result.notes[1]


def test_single_reads_at_many_lines_of_a_library_are_no_waste():
    body = """
        library = {}
        exec(compile("def log(x):" + "\\n    x.item()" * 9, torch.__path__[0] + "_logger/log.py", "exec"), library)
        while True:
            library["log"](step())"""
    result = estimate(body, nprocs=1)
    assert result.ok, result
    assert not any("waits for the GPU" in note for note in result.notes)


@pytest.mark.parametrize(("keeping", "passes"), [("output.sum().item()", range(5, 10)), ("output.cpu()", [30])])
def test_a_long_evaluation_is_left_early_unless_it_keeps_tensors(keeping, passes):
    body = f"""
        kept = []
        with torch.no_grad():
            for _ in range(30):
                output = model(torch.randn(256, 512, device="cuda"))
                kept.append({keeping})
            print(len(kept))
        for turn in range(99):
            with torch.no_grad():
                model(output)
            if turn > 12:
                step()"""
    result = estimate(body, nprocs=1)
    assert not result.findings, result
    assert int(result.log) in passes


def test_a_weight_whose_class_has_its_own_way_of_moving():
    body = """
        class Packed(torch.nn.Parameter):
            def to(self, device):
                return Packed(super().to(device=device), False)
        model.packed = Packed(torch.empty(2**26, dtype=torch.uint8), False).to("cuda")
        step()"""
    result = estimate(body, nprocs=1)
    assert (result.ok, result.peak > 2**26) == (True, True), result


def test_what_every_rank_loads_onto_the_first_gpu_counts_there():
    body = """
        if not rank:
            torch.save(torch.empty(2**28, device="cuda"), "saved.pt")
            __import__("gc").collect()  # torch 2.6 leaves what it saves in a cycle
        dist.barrier()
        torch.load("saved.pt")
        step()"""
    result = estimate(body, gpu=4)
    assert (kinds(result), result.peak) == (["out-of-memory", "wrong-device"], pytest.approx(8 * 2**30, rel=0.01))
    assert result.savings[0].peak == pytest.approx(2**30, rel=0.05)


def test_samples_of_several_lengths_get_a_note_and_a_short_batch_does_not():
    body = """
        for shape in {}:
            model(torch.randn(*shape, 512, device="cuda")).sum().backward()
            optimizer.step()"""
    uneven, short = (estimate(body.format(each), nprocs=1) for each in ([(4, 300), (4, 90)], [(4, 300), (2, 300)]))
    assert ["from [90, 512] to [300, 512]" in str(each.notes) for each in (uneven, short)] == [True, False]
    assert "differed" not in str(short.notes)


def test_a_generated_text_runs_to_its_limit():
    body = """
        scores = torch.randn(2, 50_000, device="cuda")
        assert not {*scores.argmax(-1).tolist(), *scores.multinomial(1).flatten().tolist()} & {0, 1, 2, 49_999}
        step()"""
    estimate(body, nprocs=1).assert_ok()


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(
            """
            chosen = torch.randn(2**15, 64, device="cuda").topk(4).indices.flatten()
            assert torch.histc(chosen.float(), 64, 0, 63).tolist() == [2**11] * 64""",
            id="a router's counts",
        ),
        pytest.param(
            """
            scores = torch.randn(2**15, 64, device="cuda")
            is_chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(4).indices, True)
            assert is_chosen.sum(0).tolist() == [2**11] * 64""",
            id="a router's map",
        ),
        pytest.param(
            """
            is_image = (torch.arange(4096, device="cuda") < 10)[:, None].expand(4096, 4096)
            assert torch.randn(4096, 4096, device="cuda")[is_image].numel() == 10 * 4096""",
            id="a mask that is spread over a large tensor",
        ),
        pytest.param(
            """
            batch = model(torch.randn(64, 4, 512, device="cuda"))
            packed = torch.nn.utils.rnn.pack_padded_sequence(batch, [64, 50, 9, 3])
            assert packed.data.shape == (126, 512)
            packed.data.sum().backward()""",
            id="packed sequences",
        ),
        pytest.param(
            """
            scores, text = model(torch.randn(64, 4, 512, device="cuda")), torch.ones(4, 9, device="cuda").long()
            torch.nn.functional.ctc_loss(scores, text, torch.full([4], 64), torch.full([4], 9)).backward()""",
            id="an operator with no meta kernel",
        ),
    ],
)
def test_sizes_that_integers_decide_are_the_real_ones(body):
    estimate(textwrap.dedent(body) + "\nstep()", nprocs=1).assert_ok()


@pytest.mark.slow
def test_a_distributed_checkpoint_is_saved_and_loaded_though_most_shards_are_absent():
    body = """
        import torch.distributed.checkpoint as checkpoint, torch.distributed.fsdp as fsdp
        optimizer = torch.optim.AdamW(fsdp.fully_shard(model).parameters())
        step()
        checkpoint.save(state := model.state_dict(), checkpoint_id="saved")
        checkpoint.load(state, checkpoint_id="saved")
        dist.all_gather_object(told := [None] * world_size, "x" * rank)
        assert (told[0], told[-1]) == ("", "xxxxxxx")"""
    estimate(body).assert_ok()


def test_of_a_safetensors_file_only_the_small_tensors_are_read():
    safetensors = pytest.importorskip("safetensors.torch")
    saved = {"weights": torch.full([512, 512], 7.0), "scale": torch.tensor([3.0]), "tokens": torch.arange(10**5)}
    safetensors.save_file(saved | {"none": torch.ones(0)}, "model.safetensors")
    body = """
        import safetensors.torch
        loaded = safetensors.torch.load_file("model.safetensors")
        assert (loaded["scale"].item(), loaded["tokens"][-1].item()) == (3, 10**5 - 1)
        assert 7 not in loaded["weights"][0].tolist()
        step()"""
    estimate(body, nprocs=1).assert_ok()


def attend(mask, dtype, dropout):
    query = torch.randn(1, 8, 4096, 64, device="cuda", dtype=dtype, requires_grad=True)
    mask = torch.ones(4096, 4096, dtype=torch.bool, device="cuda") if mask else None
    optimizer = torch.optim.SGD([query], lr=0.1)
    torch.nn.functional.scaled_dot_product_attention(query, query, query, mask, dropout).sum().backward()
    optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "dtype", "gpu", "keeps_scores"),
    [
        (False, torch.bfloat16, "H100", False),
        (True, torch.float32, "H100", False),
        (False, torch.float16, "T4", False),
        (False, torch.bfloat16, "T4", True),
    ],
)
def test_attention_keeps_its_scores_only_where_the_gpu_has_no_fused_kernel(mask, dtype, gpu, keeps_scores):
    result = dn.estimate(attend, (mask, dtype, 0.1), nprocs=1, gpu=gpu)
    assert (result.ok, result.peak > 8 * 4096 * 4096 * 2) == (True, keeps_scores), result


def test_attention_whose_heads_share_their_keys_has_the_arithmetic_of_all_heads():
    body = """
        query, key = (torch.randn(1, heads, 8192, 64, device="cuda", dtype=torch.bfloat16) for heads in (8, 2))
        attend = torch.nn.functional.scaled_dot_product_attention
        attend(query.requires_grad_(), key, key, enable_gqa=True).sum().backward()
        step()"""
    result = estimate(body, nprocs=1)
    assert result.ok, result
    assert result.bounds[0].amount == f"{7 * 2 * 8 * 8192**2 * 64 / 1e12:.3g} TFLOP"  # two products, and five back


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_flex_attention_keeps_no_scores_whatever_else_it_returns(dtype):
    body = f"""
        from torch.nn.attention.flex_attention import flex_attention
        query, key = (torch.randn(1, heads, 8192, 64, device="cuda", dtype=torch.{dtype}) for heads in (8, 2))
        output, sums = flex_attention(query.requires_grad_(), key, key, enable_gqa=True, return_lse=True)
        (output * sums[..., None]).sum().backward()
        step()"""
    result = estimate(body, nprocs=1)
    assert (result.ok, result.peak < 2**28) == (True, True), result


def test_the_command_saves_its_result_and_exits_with_1_when_it_does_not_fit(capsys):
    with open("train.py", "w") as file:
        file.write(OPENING + "step()")
    assert _cli.main(["estimate", "-n", "1", "--gpu", "0.01", "--json", "out.json", "-m", "train"]) == 1
    assert "does not fit" in capsys.readouterr().out
    assert kinds(dn.load("out.json")) == ["out-of-memory"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpu": "A100"}, "A100-40GB, A100-80GB"),
        ({"gpu": "H1000"}, "Did you mean 'H100'"),
        ({"gpu": -1}, "number of GiB"),
        ({"gpu": True}, "number of GiB"),
        ({"nprocs": 0}, "nprocs is a number"),
        ({"nnodes": 10**6}, "up to 32,768 ranks"),
        ({"largest": "batch_size"}, "Give gpu too"),
        ({"largest": "batchsize", "gpu": "24GB"}, "Did you mean 'batch_size'"),
        ({"largest": "rate", "gpu": "nvidia t4"}, "whole number"),
    ],
)
def test_a_wrong_call_names_the_way_out(options, words):
    with pytest.raises(ValueError, match=words):
        dn.estimate(lambda batch_size=8, rate=0.1: None, **options)


def test_an_operator_of_a_library_that_copies_into_a_view_fills_no_memory_here():
    """FSDP2 copies each shard so."""
    body = """
        import psutil
        library = torch.library.Library("packing", "DEF")
        library.define("second_half(Tensor source, Tensor(a!) whole) -> Tensor")
        for kernel in ("CPU", "Meta"):
            library.impl("second_half", lambda source, whole: whole[len(source) :].copy_(source), kernel)
        before, whole = psutil.Process().memory_info().rss, torch.empty(2**27 + 4, device="cuda")[4:]
        half = torch.ops.packing.second_half(torch.ones(2**26, device="cuda"), whole)
        assert half.data_ptr() == whole[2**26 :].data_ptr() and half.shape == (2**26,)
        assert psutil.Process().memory_info().rss - before < 2**27
        step()"""
    estimate(body, nprocs=1).assert_ok()


@pytest.mark.slow
def test_a_rank_that_fails_is_not_ended_while_it_works_out_its_figures():
    body = """
        import time
        from ddp_notebook._sizing import memory
        from ddp_notebook._trial import loop
        profile = memory.MemoryProfile
        memory.MemoryProfile = lambda *args: time.sleep(loop._FOR_CLEANUP + 3) or profile(*args)  # as a long trace does
        assert step().item() < 0.5"""
    result = estimate(body, nprocs=1)
    assert (kinds(result), result.peak > 0) == (["undecided"], True)


def test_a_model_without_a_batch_is_refused_at_once():
    with pytest.raises(ValueError, match="Linear needs a batch"):
        dn.estimate(torch.nn.Linear(2, 2))
