"""Real child processes that do as a test tells them."""

import ast
import contextlib
import os
import signal
import subprocess
import sys

from tests.support.exporter import environment

_PROGRAM = """
import ctypes, os, subprocess, sys, threading, time
libc = ctypes.CDLL(None)

def rename(name):
    libc.prctl(15, name)

def fork(then=None):
    ready, signal_ready = os.pipe()
    if not (pid := os.fork()):
        then and then()
        os.write(signal_ready, b".")
        time.sleep(600)
        os._exit(0)
    os.read(ready, 1)
    return pid

def end_main_thread():
    threading.Thread(target=time.sleep, args=(600,)).start()
    print(None, flush=True)
    libc.pthread_exit(None)

for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class Puppet:
    def __init__(self, *arguments, env=None, **popen_options):
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(env),
            start_new_session=True,
            **popen_options,
        )
        self.pid = self.process.pid
        self.do("None")

    def do(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())

    def kill(self):
        """Itself alone: its children live on."""
        self.process.kill()
        self.process.wait()

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()
        self.process.stdin.close()
