cmake_minimum_required(VERSION 3.21)
project(tensorsmith LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels use the vector types of GCC and Clang. Set CXX=clang++ and CMAKE_GENERATOR=Ninja.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  native/module.cpp native/arithmetic.cpp native/dispatch.cpp native/exchange.cpp native/file_io.cpp)

# Contraction into fused multiply-adds would make results depend on the instruction set.
# Without trapping math the compiler may turn branches into selects, which changes no value.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT native/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE TS_KERNELS=kernels_${isa})
  target_compile_options(kernels_${isa} PRIVATE
    -O3 -Wall -Wextra -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing ${ARGN}
    $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-bitwise-instead-of-logical>)  # & and | keep loops free of branches
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(baseline)
# The compiler is asked, since a Mac may be building for the other processor.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86)
if(TARGET_IS_X86)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # which spills wide vectors to a stack that it can't align
    add_compile_options(-Wa,-muse-unaligned-vector-move)
  endif()
  add_kernels(avx2 -mavx2 -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
  target_compile_definitions(_native PRIVATE TS_X86)
endif()

install(TARGETS _native LIBRARY DESTINATION tensorsmith)
# The CUDA engine compiles the same conversions at run time.
install(FILES native/kernels/scalar.h DESTINATION tensorsmith)
