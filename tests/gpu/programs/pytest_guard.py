"""Healthy: a test suite whose last test expects an out-of-memory error."""

import pytest
import torch
from common import cap, clock, mlp

cap(2)


def test_trains():
    net = mlp()
    for _ in clock(12, 5):
        net(torch.randn(64, 2048, device="cuda")).sum().backward()


def test_oversize_is_refused():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**30, device="cuda")
