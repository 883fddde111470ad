"""Compiles the native tracer into the wheel. With no compiler, the wheel is built without it."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "gpumem_exporter/probe/native"


class TracerHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        builder = runpy.run_path(f"{self.root}/exporter/{PACKAGE}/build.py")
        self._scratch = tempfile.TemporaryDirectory()
        try:
            folder = builder["BUILT"] if version == "editable" else Path(self._scratch.name)
            built = builder["build"](folder)
        except builder["BuildError"] as error:
            self.app.display_warning(f"The native tracer was not built: {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {
                str(file): f"{PACKAGE}/lib/{file.name}" for file in built
            }
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
