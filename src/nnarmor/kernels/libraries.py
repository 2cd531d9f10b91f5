"""Finding a library of the kernels: in the package, or else in the user's cache, built on first use."""

import ctypes
import functools
import subprocess
from pathlib import Path

from nnarmor.base.errors import InputError, one_line
from nnarmor.base.files import cache_folder
from nnarmor.base.progress import announce
from nnarmor.kernels import toolchain


@functools.cache
def library(variant: str) -> ctypes.CDLL:
    """Its calls release the GIL."""
    cache = cache_folder()
    places = [folder / toolchain.library_name(variant) for folder in (Path(__file__).with_name("lib"), cache)]
    if not (path := next((place for place in places if place.exists()), None)):
        announce(f"Building the {variant} kernels, once.")
        try:
            path = toolchain.build(variant, cache)
        except (OSError, subprocess.CalledProcessError) as error:
            raise InputError(
                f"Cannot build the kernels with {toolchain.compiler(variant)[0]} "
                f"({one_line(Exception(getattr(error, 'stderr', error)), 150)}): "
                "install GCC 11 or Clang 14, or later."
            ) from error
    return ctypes.CDLL(str(path))
