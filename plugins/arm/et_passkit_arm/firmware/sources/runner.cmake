# The CMakeLists.txt of the program that runs any .pte for the simulator qemu.
cmake_minimum_required(VERSION 3.19)
project(runner C CXX)
set(NAME runner)
include(runtime.cmake)
add_executable(runner runner.cpp)
target_link_libraries(runner ${RUNTIME})
