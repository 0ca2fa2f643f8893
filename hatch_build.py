"""Compiles the CPU kernels into the wheel, or beside their sources for an editable install."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_all = runpy.run_path(str(Path(self.root, "kernels/qmoe_kernels/cpu/compiler.py")))["build_all"]
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            build_all()
        else:
            for library in build_all(Path(self._folder.name)):
                build_data["force_include"][str(library)] = f"qmoe_kernels/cpu/{library.name}"
        # The libraries have a C ABI, so the wheel depends on the platform but on no Python or torch version.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
