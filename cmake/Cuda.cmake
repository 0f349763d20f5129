# Whether to build CUDA (GRADOPS_CUDA), and for what (TORCH_CUDA_ARCH_LIST). Both are read from the
# environment at every configure. No GPU is ever probed.

set(cuda_mode "$ENV{GRADOPS_CUDA}")
if(NOT cuda_mode MATCHES "^(auto|on|off|)$")
  message(FATAL_ERROR "GRADOPS_CUDA must be auto, on or off, but is '${cuda_mode}'")
endif()

if(cuda_mode STREQUAL "off")
  message(STATUS "Skipping the CUDA kernels: GRADOPS_CUDA=off")
else()
  if(DEFINED ENV{CUDACXX})
    set(nvcc "$ENV{CUDACXX}")
  else()
    find_program(nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  endif()
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "nvcc")
    set(CMAKE_CUDA_ARCHITECTURES 80) # For CMake's compiler check alone.
    enable_language(CUDA)
  elseif(cuda_mode STREQUAL "on")
    message(FATAL_ERROR "GRADOPS_CUDA=on, but there is no nvcc: put it on PATH, or set CUDA_HOME")
  else()
    message(STATUS "Skipping the CUDA kernels: no nvcc found")
  endif()
endif()

# Sets the target's architectures, and returns their names as torch.cuda.get_arch_list() has them.
function(gradops_use_cuda target names_variable)
  string(REGEX MATCHALL "[^ ;,]+" requested "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT requested)
    # Code also runs on the later minor versions of its generation, and the PTX on all the rest.
    # 8.6 has twice the float32 lanes of 8.0, which only its own code uses.
    set(requested 7.5 8.0 8.6 9.0+PTX)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND requested 10.0 12.0)
    endif()
  endif()

  foreach(entry IN LISTS requested)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST takes entries like 8.0 or 9.0+PTX, not '${entry}'")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    list(APPEND architectures ${number}-real)
    list(APPEND names sm_${number})
    if(CMAKE_MATCH_3)
      list(APPEND architectures ${number}-virtual)
      list(APPEND names compute_${number})
    endif()
  endforeach()

  set_target_properties(${target} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_STANDARD 20
    CUDA_STANDARD_REQUIRED ON
    CUDA_VISIBILITY_PRESET hidden
    CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(${target} PRIVATE
    --threads=0 # The architectures, in parallel.
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  # Our copy of the CUDA runtime must not answer calls meant for torch's.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set(${names_variable} ${names} PARENT_SCOPE)
endfunction()
