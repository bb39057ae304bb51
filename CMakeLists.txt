cmake_minimum_required(VERSION 3.18)
project(jaxact LANGUAGES CXX)

# The kernels need the vector extensions of GCC or Clang. pyproject.toml says what a failure leads to.
set(CMAKE_CXX_STANDARD 17)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_dir)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wno-psabi -fno-math-errno -ffp-contract=fast)
# Newer GCCs unfuse the multiply-add of a loop with one running sum. A product's smallest tile would
# then round unlike the others, and an example's result would depend on its place in the batch.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)

# Each family keeps its kernels in its own src/ folder.
set(lowering "${CMAKE_CURRENT_SOURCE_DIR}/jaxact/lowering")
file(GLOB sources RELATIVE "${lowering}" CONFIGURE_DEPENDS
  "${lowering}/*/src/*.cc" "${lowering}/*/src/*.h")
list(SORT sources)
list(TRANSFORM sources PREPEND "${lowering}/")
include_directories("${lowering}")

# The digest of those sources, which library.py computes in the same way.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 "${source}" hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 digest "${hashes}")

set(runtime "${lowering}/_native/src/runtime.cc")
list(REMOVE_ITEM sources "${runtime}")
add_library(runtime OBJECT "${runtime}")
target_include_directories(runtime SYSTEM PRIVATE "${jaxlib_dir}/include")
target_compile_definitions(runtime PRIVATE JAXACT_DIGEST="${digest}")

# One library per instruction set, so that the linker cannot give one an inline function that was
# compiled for another.
function(add_kernels isa)
  add_library(${isa} MODULE $<TARGET_OBJECTS:runtime> ${sources})
  target_compile_options(${isa} PRIVATE ${ARGN})
  # Parsing these takes as long as compiling most files does.
  target_precompile_headers(${isa} PRIVATE "${lowering}/_native/src/simd.h" <cmath> <memory>)
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  set_target_properties(${isa} PROPERTIES PREFIX kernels_ SUFFIX .so)
  install(TARGETS ${isa} DESTINATION jaxact/lowering/_native)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

# The kernels as a program that needs no JAX, for `make aarch64` and `make threads`.
if(JAXACT_RUN_KERNEL)
  add_executable(run_kernel tests/emulated/run_kernel.cc ${sources})
  target_include_directories(run_kernel SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_definitions(run_kernel PRIVATE JAXACT_DIGEST="${digest}")
  target_link_libraries(run_kernel PRIVATE Threads::Threads)
endif()
