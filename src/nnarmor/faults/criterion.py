"""A user's own test of failure."""

import hashlib
import importlib
import inspect
import runpy

from nnarmor.base.errors import InputError, one_line
from nnarmor.faults.trials import Criterion


def find_criterion(given: Criterion | str | None) -> tuple[Criterion | None, str | None]:
    """The function, and a name that changes with its source. Text is `FILE.py:NAME` or `MODULE:NAME`."""
    if given is None:
        return None, None
    function: object = given
    if isinstance(given, str):
        place, _, name = given.rpartition(":")
        try:
            found = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
            function = found[name]
        except Exception as error:  # the user's code
            raise InputError(
                f"Cannot load --criterion {given} ({type(error).__name__}: {one_line(error, 100)}): "
                "write it like checks.py:failed."
            ) from error
    if not callable(function):
        raise InputError("The criterion is not a function: give one of the outputs without and with a fault.")
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        code = getattr(function, "__code__", None)
        source = repr((code.co_code, code.co_names)) if code else ""
    name = getattr(function, "__qualname__", type(function).__name__)
    return function, f"{name} {hashlib.sha256(source.encode()).hexdigest()[:12]}"
