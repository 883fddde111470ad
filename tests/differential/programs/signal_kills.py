import os
import signal

import workload

workload.step(0.1)
os.kill(os.getpid(), signal.SIGTERM)
