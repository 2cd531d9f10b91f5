"""Builds the kernels' libraries into the wheel. Without a compiler they are built on first use instead."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

toolchain = runpy.run_path("src/nnarmor/kernels/toolchain.py")
IN_PLACE = Path("src/nnarmor/kernels/lib")


class Native(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildKernels(build_ext):
    def run(self) -> None:
        folder = IN_PLACE if self.editable_mode else Path(self.build_lib, "nnarmor/kernels/lib")
        wanted = {folder / toolchain["library_name"](variant): variant for variant in toolchain["IN_WHEEL"]}
        for stale in set(folder.glob("*.so")) - wanted.keys():
            stale.unlink()
        for path, variant in wanted.items():
            try:
                if (
                    built := IN_PLACE / path.name
                ).exists() and not path.exists():  # its name is its sources' hash
                    folder.mkdir(parents=True, exist_ok=True)
                    shutil.copy(built, path)
                if not path.exists():
                    toolchain["build"](variant, folder)
            except (OSError, subprocess.CalledProcessError) as error:
                cause = getattr(error, "stderr", error)
                print(f"The {variant} kernels were not built: {cause}", file=sys.stderr)


class AnyPython(bdist_wheel):
    """The libraries are loaded with ctypes, so one wheel serves every Python on its platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=Native, cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPython})
