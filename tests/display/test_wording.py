import pytest

from ddp_notebook._findings import a


@pytest.mark.parametrize(
    "phrase",
    ["an int", "a list", "an OSError", "an LSTM", "a Linear", "an ndarray", "a UserDict", "a UNet", "an Unpickler"],
)
def test_a_types_name_gets_the_article_that_it_is_spoken_with(phrase):
    assert a(phrase.split()[1]) == phrase
