// In place of the NPU's driver, so that a program can be loaded where none is. It cannot run.
#include <executorch/backends/arm/runtime/EthosUBackend_Internal.h>

namespace executorch::backends::arm {

using namespace executorch::runtime;

PlatformState *platform_init(ArrayRef<CompileSpec>, MemoryAllocator *) { return nullptr; }

void platform_destroy(PlatformState *) {}

Error platform_execute(BackendExecutionContext &, const ExecutionHandle *, const VelaHandles &, int,
                       int, Span<EValue *>, char *) {
  return Error::NotSupported;
}

}  // namespace executorch::backends::arm
