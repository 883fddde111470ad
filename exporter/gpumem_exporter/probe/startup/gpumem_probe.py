"""Tells gpumem-exporter what a program's GPU memory pools hold. Importing it turns it on.

GPUMEM_PROBE=off keeps it off, and GPUMEM_PROBE=run is the fine pace of `gpumem-exporter run`.
This file loads the probe's modules as its own submodules. `run --copy-probe` writes their source
into the copy, which therefore works alone.
"""

# Only modules that Python has loaded already, or that no file can shadow. Even __future__ can be.
import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder
from _thread import get_ident

ERRORS_VARIABLE = "GPUMEM_PROBE_ERRORS"
OFF = ("off", "0", "false", "no")

_SOURCES: dict[str, str] = {}
__path__: list[str] = []
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class _Importer:
    """While the probe loads, finds its modules, and the standard ones whatever shadows them."""

    def __init__(self) -> None:
        self._thread = get_ident()
        extensions = [entry for entry in sys.path if entry.endswith("/lib-dynload")]
        self._folders = [_STANDARD_LIBRARY, *extensions]
        self.standard_modules: set[str] = set()

    def find_spec(self, name: str, path: object = None, _: object = None) -> "ModuleSpec | None":
        if name.startswith(f"{__name__}."):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if path or get_ident() != self._thread or name in sys.builtin_module_names:
            return None
        self.standard_modules.add(name)
        return PathFinder.find_spec(name, self._folders)

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"].rpartition(".")[2]
        if _SOURCES:
            source = _SOURCES[name]
        else:
            folder = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
            with open(f"{folder}/agent/{name}.py", encoding="utf-8") as file:
                source = file.read()
        # Coverage tools skip code whose file name is in angle brackets.
        exec(compile(source, f"<gpumem-probe {name}>", "exec"), vars(module))


def _take_modules(packages: set[str]) -> dict[str, object]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _shadowing_modules() -> set[str]:
    """The program's imported modules that have the name of a standard one."""
    standard = {file.removesuffix(".py") for file in os.listdir(_STANDARD_LIBRARY)}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in standard}
    return {name for name, file in files.items() if file and not file.startswith(_STANDARD_LIBRARY)}


def _start(mode: str) -> None:
    """Leaves sys.modules as it was, so that the program's imports find what they would alone."""
    importer, set_aside = _Importer(), _take_modules(_shadowing_modules())
    sys.meta_path.insert(0, importer)
    try:
        __import__(f"{__name__}.sampler")
    finally:
        sys.meta_path.remove(importer)
        # The C halves of standard modules stay, since not all of them can be loaded twice.
        ours = importer.standard_modules
        _take_modules({name for name in ours if name[0] != "_" or name.endswith("__")})
        sys.modules.update(set_aside)  # type: ignore[arg-type]
    pace, sampler = sys.modules[f"{__name__}.pace"], sys.modules[f"{__name__}.sampler"]
    sampler.Probe(pace.RUN_PACE if mode == "run" else pace.CLUSTER_PACE).install()


def _report(error: Exception) -> None:
    """Tells `run` why there is no probe, through the file that it made for this."""
    try:
        file = os.open(os.environ[ERRORS_VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        with open(file, "w", encoding="utf-8", errors="replace") as errors:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            errors.write(f"{os.getpid()} {reason}\n")
    except (KeyError, OSError):
        pass


_mode = os.environ.get("GPUMEM_PROBE", "").strip().lower()
# By name, since two copies of the probe can meet in one program.
_running = any(type(hook).__module__.endswith("gpumem_probe") for hook in sys.meta_path)
if _mode not in OFF and not _running:
    try:
        _start(_mode)
    except Exception as error:
        _report(error)
