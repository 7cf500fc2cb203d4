/* ExecuTorch's EXECUTORCH_LIBRARY takes no overloaded kernel, and none with several outputs. */
#include <optional>
#include <type_traits>
#include <utility>

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

namespace passkit {

using executorch::aten::ArrayRef;
using executorch::aten::Tensor;
using executorch::runtime::EValue;
using executorch::runtime::KernelRuntimeContext;
using Stack = executorch::runtime::Span<EValue *>;

template <typename T>
struct As {};

inline Tensor &unboxed(EValue &value, As<Tensor>) { return value.toTensor(); }
inline auto unboxed(EValue &value, As<ArrayRef<std::optional<Tensor>>>) { return value.toListOptionalTensor(); }
template <typename T>
std::optional<T> unboxed(EValue &value, As<std::optional<T>>) { return value.toOptional<T>(); }
template <typename T>
T unboxed(EValue &value, As<T>) { return value.to<T>(); }

template <typename Result, typename... Arguments, size_t... Places>
void call(Result (*kernel)(KernelRuntimeContext &, Arguments...), KernelRuntimeContext &context,
          Stack stack, std::index_sequence<Places...>) {
  kernel(context, unboxed(*stack[Places], As<std::decay_t<Arguments>>{})...);
}

/* Of a kernel's overloads, this takes the one that begins with the context. */
template <typename Result, typename... Arguments>
void call(Result (*kernel)(KernelRuntimeContext &, Arguments...), KernelRuntimeContext &context, Stack stack) {
  call(kernel, context, stack, std::index_sequence_for<Arguments...>{});
}

}  // namespace passkit

#define REGISTER_KERNEL(name, function)                                                  \
  static const auto registered_##function = executorch::runtime::register_kernel(        \
      executorch::runtime::Kernel(name, [](passkit::KernelRuntimeContext &context, passkit::Stack stack) { \
        passkit::call(function, context, stack);                                         \
      }))
