import gc
import os

import pytest

# Without this, ExecuTorch's Qualcomm backend tries to download an SDK.
os.environ.setdefault("QNN_SDK_ROOT", "")
# The models are tiny, and the test workers already use every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tracing makes millions of small objects, and collecting them often took a fifth of the time.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def quick_unless_end_to_end(request):
    """Modules marked ``end_to_end`` run on torch as users have it."""
    from benchmarks.quick_export import quick_export

    if request.node.get_closest_marker("end_to_end"):
        yield
    else:
        with quick_export():
            yield
