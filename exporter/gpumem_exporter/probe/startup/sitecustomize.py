"""Python imports this at start-up when its folder is on PYTHONPATH.

It starts the probe, then hands over to the `sitecustomize` that it hides, if there is one. Any
Python may meet this file, so its syntax is old.
"""

import os
import sys

try:
    if sys.version_info >= (3, 9):
        __import__("gpumem_probe")
    elif os.environ.get("GPUMEM_PROBE") == "run":
        _errors = os.open(os.environ["GPUMEM_PROBE_ERRORS"], os.O_WRONLY | os.O_APPEND)
        _reason = "%d it needs Python 3.9 or later, and this is %s\n"
        os.write(_errors, (_reason % (os.getpid(), sys.version.split()[0])).encode())
        os.close(_errors)
except Exception:
    pass  # the program runs without it

_folder = os.path.dirname(os.path.abspath(__file__))
_entries = [pair for pair in enumerate(sys.path) if os.path.abspath(pair[1]) == _folder]
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
    # `run` added the installed folder. A copy's folder is the user's, and may hold their modules.
    if not _folder.endswith("/gpumem_exporter/probe/startup"):
        for _index, _entry in _entries:
            sys.path.insert(_index, _entry)
