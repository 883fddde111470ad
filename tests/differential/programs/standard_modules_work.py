import ctypes
import enum
import json
import pickle
import re
import typing

import workload

workload.step(0.3)
print(pickle.loads(pickle.dumps(re.compile("(a)", re.I))).sub(r"\1b", "A"), json.loads("[1]"))
print(ctypes.pointer(ctypes.c_int(3))[0], isinstance(re.I, enum.Flag), typing.get_args(list[int]))
