import gc
import os

# Without this, ExecuTorch's Qualcomm backend tries to download an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")
# The models are tiny, and the test workers already use every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tracing makes millions of small objects, and collecting them often took a fifth of the time.
gc.set_threshold(100_000)


def pytest_configure(config):
    from benchmarks.quick_export import list_operators_once

    list_operators_once()
