"""A model on the Hub is estimated from its files' headers, and nothing false gets into the user's cache."""

import re
from pathlib import Path

import pytest
import torch
from servers import serving

import ddp_notebook as dn

pytestmark = pytest.mark.slow
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """The user's cache, the bytes of the model's weights, and the models that are served."""
    import transformers

    models, home = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("home")
    config = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=2048)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(models / "whole")
    model.save_pretrained(models / "sharded", max_shard_size="3MB")

    def answer(method, path, body):
        path = path.partition("?")[0]
        if match := re.fullmatch(r"/api/models/us/(\w+)(/revision/\w+|(/tree/.*))?", path):
            files = {file.name: file.stat().st_size for file in (models / match[1]).iterdir()}
            tree = [{"type": "file", "path": name, "size": size, "oid": "b" * 40} for name, size in files.items()]
            return tree if match[3] else {"id": match[1], "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        match = re.fullmatch(r"/us/(\w+)/resolve/\w+/(.*)", path)
        if not match or not (file := models / match[1] / match[2]).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{file.name.encode().hex()}"'}, file.read_bytes()

    with serving(answer) as (address, _), pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_ENDPOINT": address, "HF_HOME": home, "HF_HUB_OFFLINE": 0}.items():
            patch.setenv(name, str(value))
        yield home, 4 * model.num_parameters(), models


def finetune(name, takes_the_folder=False):
    import huggingface_hub
    import transformers

    source = huggingface_hub.snapshot_download(name) if takes_the_folder else name
    model = transformers.AutoModelForCausalLM.from_pretrained(source).cuda()
    optimizer, tokens = torch.optim.SGD(model.parameters()), torch.randint(2048, (2, 256), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()


@pytest.mark.parametrize("args", [("us/whole",), ("us/sharded",), ("us/sharded", True)])
def test_weights_that_are_not_in_the_cache_stay_out_of_it(hub, args):
    home, weights, _ = hub
    result = dn.estimate(finetune, args, nprocs=1, timeout=200)
    assert result.ok, result
    assert result.parts["parameters"] == pytest.approx(weights, rel=0.01)
    assert f"The weights of {args[0]} were not downloaded, only their shapes." in result.notes
    assert all(file.stat().st_size < 2**20 for file in home.rglob("*"))


def download():
    import huggingface_hub

    return huggingface_hub.hf_hub_download("us/whole", "model.safetensors")


def test_a_later_run_gets_the_real_weights_and_a_later_estimate_uses_those(hub):
    real = dn.trial(download, nprocs=1, timeout=200).ranks[0].value
    assert Path(real).read_bytes() == (hub[2] / "whole/model.safetensors").read_bytes()
    result = dn.estimate(finetune, ("us/whole",), nprocs=1, timeout=200)
    assert result.ok, result
    assert not any("downloaded" in note for note in result.notes)
