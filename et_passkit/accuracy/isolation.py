"""Call vendors' tools in a forked process, where they may print, abort or hang."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

import torch

from et_passkit.accuracy.runtime import ProcessDied, packed, unpacked
from et_passkit.contracts.errors import PasskitError, describe

CAN_FORK = hasattr(os, "fork")
_LAST_WORDS = 300  # Characters of a dead tool's output. Its reason comes last.


class ToolError(PasskitError):
    """A tool raised an error, died, or did not answer."""


class Worker:
    """Calls one function in a child process, which sees the parent's memory as it is now.

    A new interpreter would take ten seconds to import ExecuTorch, and could not be sent a graph.
    Where the system has no fork, the function runs in this process.
    """

    def __init__(self, function: Callable[..., Any], seconds: float | None = None) -> None:
        self._function, self._seconds = function, seconds
        self._lock = threading.Lock()
        if not CAN_FORK:
            return
        (self._pipe, theirs), (watched, lifeline) = Pipe(), Pipe(duplex=False)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  _stop closes it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # torch always has threads.
            self._pid = os.fork()
        if not self._pid:
            self._pipe.close()
            lifeline.close()
            _serve(function, theirs, watched, self._log)
        theirs.close()
        watched.close()
        self._stop = weakref.finalize(
            self, _stop, os.getpid(), self._pid, self._pipe, lifeline, self._log
        )

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            succeeded, answer = (
                self._ask(arguments) if CAN_FORK else _attempt(self._function, arguments)
            )
        if not succeeded:
            raise ToolError(answer)
        return answer

    def close(self) -> None:
        if CAN_FORK:
            self._stop()

    def _ask(self, arguments: tuple[Any, ...]) -> tuple[bool, Any]:
        if not self._stop.alive:
            return False, "its process has ended"
        request = packed(arguments)
        try:
            self._pipe.send_bytes(request)
            if self._pipe.poll(self._seconds):
                return unpacked(self._pipe.recv_bytes())
            self.close()
            return False, f"it gave no answer in {self._seconds:g} s"
        except (EOFError, ConnectionError):
            return False, self._cause_of_death()
        except BaseException:  # After Ctrl-C, the next call must not get this one's answer.
            self.close()
            raise

    def _cause_of_death(self) -> str:
        self._log.seek(0)
        said = " ".join(self._log.read().decode(errors="replace").split())[-_LAST_WORDS:]
        code = self._stop()
        how = signal.Signals(-code).name if code and code < 0 else f"status {code}"
        return f"its process ended with {how}" + (f", after saying: {said}" if said else "")


def isolated(function: Callable[[], Any], seconds: float | None = None) -> Any:
    with contextlib.closing(Worker(function, seconds)) as worker:
        return worker()


def _attempt(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return True, function(*arguments)
    except Exception as error:
        return False, describe(error)


def _serve(
    function: Callable[..., Any], pipe: Connection, lifeline: Connection, log: IO[bytes]
) -> NoReturn:
    try:
        os.setpgrp()  # So that the helpers which a tool starts, such as a debugger, end with it.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        # If the parent is killed, a tool that spins in native code would otherwise never notice.
        _watcher = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=lifeline.fileno())
        gc.freeze()  # A collection would copy every page, and run the parent's finalizers.
        sys.stdout = sys.stderr = open(2, "w", 1, errors="replace", closefd=False)  # noqa: SIM115
        faulthandler.disable()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        while True:
            pipe.send_bytes(packed(_attempt(function, unpacked(pipe.recv_bytes()))))
    except ProcessDied as death:  # Pass its cause on as our own.
        if (code := death.args[0]) < 0:
            os.kill(os.getpid(), -code)
        os._exit(code)
    finally:
        os._exit(1)


def _stop(parent: int, child: int, *files: Connection | IO[bytes]) -> int | None:
    """The child's exit code. A later fork inherits this call, and must not act on it."""
    if os.getpid() != parent:
        return None
    for file in files:
        file.close()
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return None
