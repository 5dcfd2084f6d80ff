"""A trained model on two ranks. CI runs this one."""

import pytest

from tests.real_model.ranks import OnTwoRanks, two_ranks


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with two_ranks(tmp_path_factory.mktemp("gpt2"), model="distilbert/distilgpt2") as server:
        yield server


class TestGpt2(OnTwoRanks):
    pass
