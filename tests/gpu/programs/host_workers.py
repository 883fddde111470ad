"""A dataset's cache grows in each loader worker, until one is killed."""

import os
import signal

import numpy as np
import psutil
import torch
from common import cap, clock, mlp


class Images(torch.utils.data.Dataset):
    cache = {}  # noqa: RUF012

    def __len__(self):
        return 10**6

    def __getitem__(self, i):
        self.cache[i] = img = np.ones((768, 2048), "f4")
        if psutil.Process().memory_info().rss > 3.5 * 2**30:
            os.kill(os.getpid(), signal.SIGKILL)  # stands for the kernel's OOM killer
        return img[0]


batches = iter(torch.utils.data.DataLoader(Images(), batch_size=4, num_workers=2))
cap(1)
net = mlp()
for _ in clock(50, 10):
    net(next(batches).cuda()).sum().backward()
