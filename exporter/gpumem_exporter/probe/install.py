"""What `run` needs to put the probe into a program, or to copy it for a cluster."""

from collections.abc import Mapping
from pathlib import Path

STARTUP_FOLDER = Path(__file__).with_name("startup")
# startup/gpumem_probe.py repeats these two, because importing it turns the probe on.
ERRORS_VARIABLE = "GPUMEM_PROBE_ERRORS"
_OFF = ("off", "0", "false", "no")
_NO_SOURCES = "_SOURCES: dict[str, str] = {}\n"


def is_off(environment: Mapping[str, str], variable: str = "GPUMEM_PROBE") -> bool:
    return environment.get(variable, "").strip().lower() in _OFF


def copy_to(folder: Path) -> list[Path]:
    """Writes the probe as two files with no subfolder, as a ConfigMap needs. Raises OSError."""
    hook = folder / "sitecustomize.py"
    if hook.exists() and b"gpumem_probe" not in hook.read_bytes():
        raise FileExistsError(f"{hook} is not the probe's; give it a folder of its own")
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        folder / "gpumem_probe.py": _bundle(),
        hook: (STARTUP_FOLDER / hook.name).read_text("utf-8"),
    }
    for path, text in files.items():
        path.write_text(text, "utf-8")
    return list(files)


def _bundle() -> str:
    """The loader with the source of every module in it, line by line so that it can be read."""
    table = "_SOURCES = {\n"
    for module in sorted(STARTUP_FOLDER.with_name("agent").glob("[!_]*.py")):
        lines = module.read_text("utf-8").splitlines(keepends=True)
        table += f"    {module.stem!r}: (\n"
        table += "".join(f"        {line!r}\n" for line in lines) + "    ),\n"
    loader = (STARTUP_FOLDER / "gpumem_probe.py").read_text("utf-8")
    return loader.replace(_NO_SOURCES, table + "}\n")
