import numpy
import pytest
import torch
from dp_models import Record
from torch.nn.utils import rnn

from ddp_notebook._training import batches
from ddp_notebook._training.steps import loss_of


def test_share_splits_what_goes_with_the_rows_and_nothing_else():
    rows = torch.arange(5)
    batch = ((rows, {"names": list("abcde"), "mask": torch.ones(3, 3)}), {"record": Record(rows), "w": numpy.arange(5)})
    (part, named), keywords = batches.share(batch, batches.even_shares(batches.count_rows(batch), 2), 1)
    assert part.tolist() == keywords["record"].features.tolist() == keywords["w"].tolist() == [3, 4]
    assert (named["names"], named["mask"].shape) == (["d", "e"], (3, 3))
    assert len(batch[1]["record"].features) == 5


def test_pair_of_tensors_is_not_taken_for_two_rows():
    ([inputs, labels],), _ = batches.share((([torch.ones(2, 3), torch.arange(2)],), {}), [1, 1], 1)
    assert (inputs.shape, labels.tolist()) == ((1, 3), [1])


def test_packed_sequence_is_shared_by_sequence():
    batch = ((rnn.pack_sequence([torch.ones(3), torch.ones(2), torch.ones(1)]),), {})
    (part,), _ = batches.share(batch, batches.even_shares(batches.count_rows(batch), 2), 0)
    assert [len(sequence) for sequence in rnn.unpack_sequence(part)] == [3, 2]


@pytest.mark.parametrize(
    ("output", "loss"),
    [
        (torch.tensor(3.0), 3),
        ({"loss": torch.tensor(2.0), "logits": torch.ones(2)}, 2),
        ({"loss": None, "logits": torch.ones(2)}, 1),
        ((torch.ones(2), torch.arange(9), [torch.full((2,), 3.0)]), 2),
    ],
)
def test_loss_is_the_scalar_or_the_named_one_or_the_mean(output, loss):
    assert loss_of(output).item() == loss


def test_output_with_nothing_to_train_on_is_explained():
    with pytest.raises(TypeError, match="no floating-point tensor"):
        loss_of(torch.arange(3))
