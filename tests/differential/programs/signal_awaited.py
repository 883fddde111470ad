import os
import signal

import workload

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
os.kill(os.getpid(), signal.SIGTERM)
workload.step(0.1)
print(signal.sigwait({signal.SIGTERM}), signal.pthread_sigmask(signal.SIG_BLOCK, ()))
