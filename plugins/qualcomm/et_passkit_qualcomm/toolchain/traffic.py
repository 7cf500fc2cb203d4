"""The memory traffic that the HTP's compiler logs."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from et_passkit import CostModel, Estimate, LoweredMethod

measuring: ContextVar[bool] = ContextVar("measuring", default=False)
_TRAFFIC = re.compile(r"(?:read|write)_total_bytes=(\d+)")
_CHATTER = ("[INFO] [Qnn", "[WARNING] [Qnn", "====== DDR")
# A process has one stderr, so only one thread at a time can read QNN's log there.
_STDERR = threading.Lock()


class Traffic(CostModel):
    _counts: tuple[int, ...] = ()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """It writes from C, where ``redirect_stderr`` does not reach. Its errors are passed on."""
        with _STDERR, tempfile.TemporaryFile("w+", errors="replace") as file:
            sys.stderr.flush()
            original, token = os.dup(2), measuring.set(True)
            os.dup2(file.fileno(), 2)
            try:
                yield
            finally:
                sys.stderr.flush()
                os.dup2(original, 2)
                os.close(original)
                measuring.reset(token)
                file.seek(0)
                for line in filter(str.strip, file):
                    if line.startswith(_CHATTER):
                        self._counts += tuple(map(int, _TRAFFIC.findall(line)))
                    else:
                        sys.stderr.write(line)

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        return Estimate(sum(self._counts), "DDR bytes") if self._counts else None
