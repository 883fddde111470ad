import io
import pdb
import time

import workload  # noqa: F401


def work():
    time.sleep(0.2)
    total = 6 * 7
    return total


pdb.Pdb(stdin=io.StringIO("next\nnext\np total\ncontinue\n"), readrc=False).runcall(work)
