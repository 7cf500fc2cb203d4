# Builds ExecuTorch's runtime with only the KERNELS that the program calls, from checkouts:
#
#   cmake -S . -B build -DCMAKE_TOOLCHAIN_FILE=qemu.cmake -DEXECUTORCH_SOURCE=... -DCMSIS_NN_SOURCE=...
#
# PYTHON, by default python3, must have the package executorch. For an Ethos-U, set ETHOS_U_DRIVER
# to the target of Arm's core driver. Without that, the test only loads the program.
if(NOT EXECUTORCH_SOURCE)
  if(CMAKE_CROSSCOMPILING)
    message(FATAL_ERROR "Set EXECUTORCH_SOURCE and CMSIS_NN_SOURCE to checkouts of the two.")
  endif()
  return()
endif()
set(ET "${EXECUTORCH_SOURCE}")
set(MADE "${CMAKE_CURRENT_BINARY_DIR}/made")
set(RUNTIME ${NAME}_runtime)

# Its sources include one another under this name, whatever the checkout is called.
file(MAKE_DIRECTORY "${MADE}/include")
file(CREATE_LINK "${ET}" "${MADE}/include/executorch" SYMBOLIC)
if("${ET}/schema/program.fbs" IS_NEWER_THAN "${MADE}/schema/executorch/schema/program_generated.h")
  # The flatc on the PATH may be that of tosa-tools, whose version the checkout's headers refuse.
  find_program(PYTHON python3 REQUIRED)
  execute_process(
    COMMAND "${PYTHON}" -c "from executorch.data.bin import flatc; flatc()"
            --cpp --cpp-std c++11 --gen-mutable --scoped-enums
            -o "${MADE}/schema/executorch/schema" program.fbs scalar_type.fbs
    WORKING_DIRECTORY "${ET}/schema" RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "ExecuTorch's flatc failed. Set PYTHON to an interpreter that has the package.")
  endif()
endif()

file(GLOB core "${ET}/runtime/*/*.cpp" "${ET}/runtime/core/portable_type/*.cpp"
     "${ET}/runtime/core/exec_aten/util/*.cpp" "${ET}/runtime/platform/default/minimal.cpp"
     "${ET}/schema/extended_header.cpp")
list(FILTER core EXCLUDE REGEX "(parser|util)_aten\\.cpp$")
add_library(${NAME}_core STATIC ${core})
target_include_directories(${NAME}_core SYSTEM PUBLIC "${MADE}/include" "${MADE}/schema"
  "${ET}/runtime/core/portable_type/c10" "${ET}/third-party/flatbuffers/include")
target_compile_definitions(${NAME}_core PUBLIC C10_USING_CUSTOM_GENERATED_MACROS
  ET_ENABLE_PROGRAM_VERIFICATION=0 MAX_KERNEL_NUM=128)
target_compile_features(${NAME}_core PUBLIC cxx_std_17)

file(GLOB helpers "${ET}/kernels/portable/cpu/util/*.cpp" "${ET}/kernels/portable/cpu/pattern/*.cpp")
add_library(${NAME}_helpers STATIC ${helpers})
target_link_libraries(${NAME}_helpers PUBLIC ${NAME}_core)

add_library(${RUNTIME} INTERFACE)
target_link_libraries(${RUNTIME} INTERFACE ${NAME}_helpers)
target_sources(${RUNTIME} INTERFACE ${STARTUP})

if(KERNELS MATCHES "cortex_m::")
  if(NOT EXISTS "${CMSIS_NN_SOURCE}/Include/arm_nnfunctions.h")
    message(FATAL_ERROR "Set CMSIS_NN_SOURCE to a checkout of CMSIS-NN.")
  endif()
  file(READ "${CMSIS_NN_SOURCE}/Source/ConvolutionFunctions/arm_transpose_conv_s8.c" transposed)
  string(REGEX MATCH "Revision: *V\\.([0-9.]+)" _ "${transposed}")
  if(CMAKE_MATCH_1 VERSION_LESS 2.0.1 AND KERNELS MATCHES "transpose_conv")
    message(FATAL_ERROR "This CMSIS-NN gets a transposed convolution wrong. Use 8.0.0 or later.")
  endif()
  file(GLOB integers "${CMSIS_NN_SOURCE}/Source/*/*.c")
  list(FILTER integers EXCLUDE REGEX "_f(16|32|lt)[^/]*$")
  add_library(${NAME}_cmsis_nn STATIC ${integers})
  target_include_directories(${NAME}_cmsis_nn SYSTEM PUBLIC "${CMSIS_NN_SOURCE}/Include")
  target_link_libraries(${RUNTIME} INTERFACE ${NAME}_cmsis_nn)
endif()

# ExecuTorch's tables name each operator's function. A small source includes that and registers it.
set(tables "")
foreach(table kernels/portable/functions kernels/quantized/quantized backends/cortex_m/ops/operators)
  file(READ "${ET}/${table}.yaml" text)
  string(APPEND tables "${text}")
endforeach()
string(REPLACE "- op: " "- func: aten::" tables "${tables}")
file(GLOB definitions "${ET}/kernels/portable/cpu/op_*.cpp" "${ET}/kernels/quantized/cpu/op_*.cpp"
     "${ET}/backends/cortex_m/ops/op_*.cpp")
foreach(kernel IN LISTS KERNELS)
  if(kernel MATCHES "^(executorch_prim::|aten::sym_|aten::_local_scalar_dense)")
    target_sources(${RUNTIME} INTERFACE "${ET}/kernels/prim_ops/register_prim_ops.cpp"
      "${ET}/kernels/prim_ops/et_view.cpp" "${ET}/kernels/prim_ops/et_copy_index.cpp")
    continue()
  endif()
  string(REGEX MATCH "- func: ${kernel}[(\n][^#]*" entry "${tables}")
  string(REGEX MATCH "kernel_name: ([a-z_:]+)::([A-Za-z0-9_]+)" _ "${entry}")
  set(space "${CMAKE_MATCH_1}")
  set(function "${CMAKE_MATCH_2}")
  string(REGEX MATCH "^[a-z_]+" library "${kernel}")
  set(home "/kernels/portable/")
  if(library STREQUAL cortex_m)
    set(home "/backends/cortex_m/")
  elseif(library STREQUAL quantized_decomposed)
    set(home "/kernels/quantized/")
  endif()
  set(found "")
  foreach(definition IN LISTS definitions)
    if(function AND definition MATCHES "${home}")
      file(READ "${definition}" text)
      if(text MATCHES "(([&>] |\nvoid |\n)${function}\\(|DEFINE_[A-Z0-9_]+\\([ \n]*${function},)")
        set(found "${definition}")
        break()
      endif()
    endif()
  endforeach()
  if(NOT found)
    message(FATAL_ERROR "There is no kernel ${kernel} in this checkout of ExecuTorch.")
  endif()
  get_filename_component(stem "${found}" NAME_WE)
  set(unit "${library}_${stem}")
  if(NOT unit IN_LIST units)
    list(APPEND units ${unit})
    set(${unit} "#include \"${found}\"\n#include \"${CMAKE_CURRENT_LIST_DIR}/register_kernel.h\"\n")
  endif()
  string(APPEND ${unit} "namespace ${space}::native { REGISTER_KERNEL(\"${kernel}\", ${function}); }\n")
endforeach()
foreach(unit IN LISTS units)
  string(MD5 digest "${${unit}}")
  if(NOT EXISTS "${MADE}/${unit}_${digest}.cpp")
    file(WRITE "${MADE}/${unit}_${digest}.cpp" "${${unit}}")
  endif()
  target_sources(${RUNTIME} INTERFACE "${MADE}/${unit}_${digest}.cpp")
endforeach()

if(EXISTS "${CMAKE_CURRENT_LIST_DIR}/no-npu.cpp")
  set(backend "${ET}/backends/arm/runtime")
  target_sources(${RUNTIME} INTERFACE "${backend}/EthosUBackend.cpp" "${backend}/VelaBinStream.cpp"
    "${backend}/EthosUBackend_IoMemcpy.cpp")
  if(ETHOS_U_DRIVER)
    target_sources(${RUNTIME} INTERFACE "${backend}/EthosUBackend_Cortex_M.cpp")
    target_link_libraries(${RUNTIME} INTERFACE ${ETHOS_U_DRIVER})
  else()
    target_sources(${RUNTIME} INTERFACE "${CMAKE_CURRENT_LIST_DIR}/no-npu.cpp")
    target_compile_definitions(${RUNTIME} INTERFACE LOAD_ONLY)
  endif()
endif()
