#include <executorch/extension/kernel_util/make_boxed_from_unboxed_functor.h>

/* Of a kernel's overloads, the one that the runtime calls. */
template <typename Result, typename... Arguments>
constexpr auto with_context(Result (*kernel)(executorch::runtime::KernelRuntimeContext &, Arguments...)) {
  return kernel;
}

#define REGISTER_KERNEL(library, name, function) EXECUTORCH_LIBRARY(library, name, *with_context(function))
