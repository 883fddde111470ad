import sys

import workload

workload.step(0.6)
ours = ("_", "gpumem_probe", "sitecustomize", "counted_pool", *sys.builtin_module_names)
print(sorted(name for name in sys.modules if not name.startswith(ours)), sys.path)
