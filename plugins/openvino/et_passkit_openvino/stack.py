"""Import this before OpenVINO or NNCF: it turns their telemetry off, and finds the C library."""

import os
import sys
from importlib.metadata import files

# OpenVINO reports its own import. It and NNCF use a stub where this package cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

# The runtime looks only on the system's path, and the wheel keeps its libraries to itself.
for _file in files("openvino") or ():
    if _file.name.startswith(("libopenvino_c.", "openvino_c.dll")):
        os.environ.setdefault("OPENVINO_LIB_PATH", str(_file.locate()))
