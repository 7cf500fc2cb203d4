// Takes a .pte through a pipe, and then answers calls. See qemu.py for their form.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <malloc.h>
#include <vector>

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

using namespace executorch::runtime;

extern "C" volatile uint32_t systick_wraps;

namespace {

constexpr size_t kAllocatorBytes = 1 << 20;
volatile uint32_t *const kSysTick = reinterpret_cast<uint32_t *>(0xE000E010);
FILE *questions, *answers;

void require(bool holds, const char *problem) {
  if (!holds) fprintf(stderr, "%s\n", problem), exit(1);
}

// Dirty, as on a board.
uint8_t *allocate(size_t bytes) {
  void *start = memalign(16, bytes + 16);
  require(start, "The emulated board has too little memory.");
  return static_cast<uint8_t *>(memset(start, 0xA5, bytes));
}

void take(void *into, size_t bytes) {
  if (fread(into, 1, bytes, questions) != bytes) exit(0);
}

int32_t take_number() {
  int32_t number;
  return take(&number, sizeof number), number;
}

template <typename T>
void give(T number) {
  fwrite(&number, sizeof number, 1, answers);
}

uint64_t ticks() {
  uint32_t wraps, left;
  do wraps = systick_wraps, left = kSysTick[2];
  while (wraps != systick_wraps || !left);
  return (uint64_t{wraps} << 24) + (0xFFFFFF - left);
}

// QEMU's clock advances by the same time with every instruction.
double ticks_per_instruction() {
  kSysTick[1] = 0xFFFFFF, kSysTick[2] = 0, kSysTick[0] = 7;
  constexpr uint32_t kRounds = 2000000;
  uint32_t left = kRounds;
  const uint64_t start = ticks();
  __asm volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(left) : : "cc");
  return (ticks() - start) / (2.0 * kRounds);
}

Method load(Program &program, const char *name, MemoryAllocator *scratch, bool shares_state) {
  static uint8_t *shared = nullptr;
  const MethodMeta meta = program.method_meta(name).get();
  auto *buffers = new std::vector<Span<uint8_t>>;
  for (size_t k = 0; k < meta.num_memory_planned_buffers(); k++) {
    const size_t bytes = meta.memory_planned_buffer_size(k).get();
    const bool is_shared = shares_state && k == 1;
    if (is_shared && !shared) shared = allocate(bytes);
    buffers->emplace_back(is_shared ? shared : allocate(bytes), bytes);
  }
  auto *structures = new MemoryAllocator(kAllocatorBytes, allocate(kAllocatorBytes));
  auto *planned = new HierarchicalAllocator({buffers->data(), buffers->size()});
  Result<Method> method = program.load_method(name, new MemoryManager(structures, planned, scratch));
  require(method.ok(), "The method does not load.");
  return std::move(*method);
}

void take_inputs(Method &method) {
  std::vector<EValue> inputs(method.inputs_size() + 1);
  require(method.get_inputs(inputs.data(), inputs.size()) == Error::Ok, "It has no inputs.");
  for (EValue &input : inputs) {
    if (!input.isTensor()) continue;
    auto &tensor = input.toTensor();
    std::vector<executorch::aten::SizesType> sizes(tensor.dim());
    for (auto &size : sizes) size = take_number();
    require(resize_tensor(tensor, {sizes.data(), sizes.size()}) == Error::Ok, "An input does not fit.");
    std::vector<uint8_t> unread(tensor.const_data_ptr() ? 0 : tensor.nbytes());
    take(unread.empty() ? tensor.mutable_data_ptr() : unread.data(), tensor.nbytes());
  }
}

void give_outputs(const Method &method) {
  for (size_t k = 0; k < method.outputs_size(); k++) {
    const EValue &output = method.get_output(k);
    if (!output.isTensor()) {
      give<double>(output.isDouble() ? output.toDouble() : output.isInt() ? output.toInt() : output.isBool() && output.toBool());
      continue;
    }
    for (const int32_t size : output.toTensor().sizes()) give(size);
    fwrite(output.toTensor().const_data_ptr(), 1, output.toTensor().nbytes(), answers);
  }
}

}  // namespace

extern "C" void et_pal_emit_log_message(et_timestamp_t, et_pal_log_level_t level, const char *,
                                        const char *, size_t, const char *message, size_t) {
  if (level == 'E' || level == 'F') fprintf(stderr, "%s\n", message);
}

int main() {
  runtime_init();
  questions = fopen("questions", "rb"), answers = fopen("answers", "wb");
  const double per_instruction = ticks_per_instruction();
  const size_t bytes = take_number();
  uint8_t *pte = allocate(bytes);
  take(pte, bytes);
  executorch::extension::BufferDataLoader loader(pte, bytes);
  Result<Program> program = Program::load(&loader);
  require(program.ok(), "The program does not load.");
  MemoryAllocator scratch(kAllocatorBytes, allocate(kAllocatorBytes));
  std::vector<Method> methods;
  for (size_t k = 0; k < program->num_methods(); k++)
    methods.push_back(load(*program, program->get_method_name(k).get(), &scratch, program->num_methods() > 1));
  give<int32_t>(methods.size());
  while (!fflush(answers)) {
    Method &method = methods[take_number()];
    take_inputs(method);
    std::vector<double> counts;
    for (Error error = Error::Ok; error != Error::EndOfMethod;) {
      const uint64_t start = ticks();
      error = method.step();
      const uint64_t spent = ticks() - start;
      require(error == Error::Ok || error == Error::EndOfMethod, "An operator failed.");
      if (error == Error::Ok) counts.push_back(spent / per_instruction);
    }
    require(method.reset_execution() == Error::Ok, "The method cannot start again.");
    give<int32_t>(counts.size());
    for (const double count : counts) give(count);
    give_outputs(method);
  }
}
