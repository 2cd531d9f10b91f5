"""Where the pieces of a campaign run: in this process, or on a Dask cluster."""

import contextlib
import hashlib
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

import nnarmor
from nnarmor.base.errors import InputError, one_line, require
from nnarmor.faults.sites import Fault
from nnarmor.faults.trials import Job, Trials

_CONNECT_SECONDS = 15
_WORKER_STATE = threading.local()


class Workers(Protocol):
    @property
    def count(self) -> int: ...

    def submit(self, key: Any, layer: str, faults: Sequence[Fault]) -> None: ...

    def collect(self) -> tuple[Any, np.ndarray]:
        """Wait for any submitted piece, and return its key and its counts."""


class Here:
    count = 1

    def __init__(self, trials: Trials) -> None:
        self._trials, self._waiting = trials, list[tuple[Any, str, Sequence[Fault]]]()

    def submit(self, key: Any, layer: str, faults: Sequence[Fault]) -> None:
        self._waiting.append((key, layer, faults))

    def collect(self) -> tuple[Any, np.ndarray]:
        key, layer, faults = self._waiting.pop(0)
        return key, self._trials(layer, faults)


def _try_faults(name: str, version: str, layer: str, faults: Sequence[Fault]) -> np.ndarray:
    """This runs on a worker."""
    from distributed import get_worker

    if version != nnarmor.__version__:
        raise InputError(f"A worker has nnarmor {nnarmor.__version__}: install {version} on every worker.")
    if getattr(_WORKER_STATE, "name", None) != name:
        _WORKER_STATE.trials, _WORKER_STATE.name = Trials(get_worker().plugins[name].job), name  # type: ignore[attr-defined]
    return _WORKER_STATE.trials(layer, faults)


class Cluster:
    """The job travels as a plugin, which the scheduler also hands to workers that join later."""

    def __init__(self, client: Any, job: Job, name: str) -> None:
        import distributed

        class Holder(distributed.WorkerPlugin):
            def __init__(self, job: Job) -> None:
                self.job = job

        client.register_plugin(Holder(job), name=name)
        self._client, self._name, self._finished = client, name, distributed.as_completed(loop=client.loop)
        self._pieces: dict[Any, tuple[Any, str, Sequence[Fault]]] = {}
        self._lost = distributed.KilledWorker

    @property
    def count(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def submit(self, key: Any, layer: str, faults: Sequence[Fault]) -> None:
        arguments = self._name, nnarmor.__version__, layer, tuple(faults)
        future = self._client.submit(_try_faults, *arguments, pure=False)
        self._pieces[future] = key, layer, faults
        self._finished.add(future)

    def collect(self) -> tuple[Any, np.ndarray]:
        future = next(self._finished)
        key, layer, _ = self._pieces.pop(future)
        try:
            return key, future.result()
        except self._lost as error:
            raise InputError(
                f"Workers keep dying on the layer {layer}: give them more memory, and run this again."
            ) from error


@contextlib.contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    import distributed

    loopback = "127.0.0.1:0"
    # A new process would otherwise run the user's script again.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        cluster = distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=loopback,
            worker_dashboard_address=loopback,
            scheduler_kwargs={"dashboard": False},
            memory_limit=None,
            silence_logs=logging.CRITICAL,
        )
    finally:
        sys.modules["__main__"] = script
    with cluster:
        yield cluster


@contextlib.contextmanager
def open_workers(
    trials: Trials, workers: int | None, scheduler: str | None, identity: str
) -> Iterator[Workers]:
    if workers is None and scheduler is None:
        yield Here(trials)
        return
    distributed = require("distributed", "cluster", "A campaign on several workers")
    name = f"nnarmor-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    with contextlib.ExitStack() as stack:
        try:
            target = scheduler or stack.enter_context(_local_cluster(workers or 1))
            client = stack.enter_context(
                distributed.Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
            pool = Cluster(client, trials.job, name)
        except (OSError, ValueError, ImportError, RuntimeError, TypeError) as error:
            raise InputError(
                f"Cannot use the cluster {scheduler or 'on this machine'} ({one_line(error, 120)}): "
                "check its "
                "address, and that it has the same nnarmor and Dask."
            ) from error
        try:
            yield pool
        except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
            raise InputError("The scheduler was lost: start it, and run the same command again.") from error
        finally:
            if scheduler and client.status == "running":
                with contextlib.suppress(OSError, ValueError):
                    client.unregister_worker_plugin(name)
