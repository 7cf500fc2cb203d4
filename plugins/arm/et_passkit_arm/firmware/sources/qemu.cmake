# A toolchain file for Arm's GCC, with which ctest runs on QEMU. See runtime.cmake.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR arm)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_CXX_COMPILER arm-none-eabi-g++)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(CMAKE_C_FLAGS_INIT "@flags -ffunction-sections -fdata-sections")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -fno-exceptions -fno-rtti -Wno-psabi -Wno-deprecated-declarations")
set(CMAKE_EXE_LINKER_FLAGS_INIT
    "--specs=rdimon.specs -Wl,--gc-sections,-u,vectors,--section-start=.vectors=0 -Wl,-Ttext-segment=@start,--defsym=heap_end=@end")
set(CMAKE_CROSSCOMPILING_EMULATOR
    qemu-system-arm -machine @board -semihosting -display none -nic none -kernel)
set(STARTUP "${CMAKE_CURRENT_LIST_DIR}/qemu-start.c")
