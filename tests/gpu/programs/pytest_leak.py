"""A test suite whose fixture keeps every model."""

import pytest
import torch
from common import cap, clock, mlp

cap(3)
BUILT = []


@pytest.fixture
def net():
    BUILT.append(mlp())
    return BUILT[-1]


@pytest.mark.parametrize("seed", range(26))
def test_gradients(net, seed):
    for _ in clock(1, 5):
        net(torch.randn(64, 2048, device="cuda")).sum().backward()


def test_config_parses():
    import time

    time.sleep(8)
