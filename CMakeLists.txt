# This file builds the extension module: the CPU kernels, and on Linux the GPU launchers. The GPU kernels are compiled
# at run time, so their headers are only installed. BUILD.bazel describes the same build.
cmake_minimum_required(VERSION 3.18)
project(jax_blockscale LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Sets the variable named by `folder` to the directory of the Python package `name`, without importing it.
function(find_python_package name folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${name}: see [build-system] in pyproject.toml.")
  endif()
  set(${folder} "${found}" PARENT_SCOPE)
endfunction()

# These sources include the GPU's portable headers and must round as the GPU does, so no FMA may be contracted.
set(QUANTIZE_SOURCES cc/cpu/quantize.cc cc/cpu/ffi/repack.cc)
set_source_files_properties(${QUANTIZE_SOURCES} PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing")

# These sources only check arguments and hand out tasks, so a lower optimization level just shortens the build.
set(PLUMBING cc/module.cc cc/cpu/ffi/attention.cc cc/cpu/ffi/quantize.cc cc/cpu/ffi/matmul.cc
             cc/cpu/ffi/write_tokens.cc cc/launcher/rocm.cc)
set_source_files_properties(${PLUMBING} PROPERTIES COMPILE_OPTIONS -O1)

file(GLOB_RECURSE CPU_SOURCES CONFIGURE_DEPENDS cc/cpu/*.cc)
nanobind_add_module(_jax_blockscale NOMINSIZE cc/module.cc ${CPU_SOURCES})
find_python_package(jaxlib JAXLIB)
# cc/host must come before cc/kernels, so that its intrinsics.cuh replaces the GPU's.
target_include_directories(_jax_blockscale PRIVATE "${PROJECT_SOURCE_DIR}" cc/host cc/kernels)
target_include_directories(_jax_blockscale SYSTEM PRIVATE "${JAXLIB}/include")
target_compile_options(_jax_blockscale PRIVATE -Wall -Wextra -Wno-psabi)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_python_package(nvidia.cu13 CUDA_RUNTIME)
  target_sources(_jax_blockscale PRIVATE cc/launcher/cuda_driver.cc cc/launcher/cuda.cc cc/launcher/rocm.cc)
  target_include_directories(_jax_blockscale SYSTEM PRIVATE "${CUDA_RUNTIME}/include")
  target_compile_definitions(_jax_blockscale PRIVATE JBS_CUDA_LAUNCHER)
  target_link_libraries(_jax_blockscale PRIVATE ${CMAKE_DL_LIBS})
endif()

install(TARGETS _jax_blockscale LIBRARY DESTINATION .)
install(DIRECTORY cc/kernels DESTINATION jax_blockscale/backends/gpu)
