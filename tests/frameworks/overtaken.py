"""Walks whose pause is broken, as a thread that waits for the GIL can break it.

In each, the program starts to free a gradient after the walk has found that no thread does. It is
held up there, with `.grad` still pointing to the dying tensor.
"""

import threading

import torch

from gpumem_exporter.probe.agent import roots
from tests.support import walked

weight = torch.nn.Parameter(torch.ones(2**20))
freeing, walk_ended = threading.Event(), threading.Event()


class Witness:
    def __del__(self):
        freeing.set()
        walk_ended.wait()


def forget():
    weight.grad = None


def follow_after_the_program(*arguments):
    thread.start()
    freeing.wait()
    follow(*arguments)


follow, roots.Roots._follow_globals = roots.Roots._follow_globals, follow_after_the_program
weight.grad = torch.ones(2**20)
weight.grad.witness = Witness()
thread = threading.Thread(target=forget)
walked.walk()
walk_ended.set()
thread.join()
print(walked.retainers()["weight"]["bytes"])
