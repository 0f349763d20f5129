# Sets the variable to the folder of cudnn.h: under CUDNN_ROOT, in NVIDIA's wheel, or on the system.
function(find_cudnn_headers variable)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia.cudnn; print(*nvidia.cudnn.__path__, sep=';')"
    OUTPUT_VARIABLE wheel
    OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_QUIET)
  find_path(found cudnn.h
    HINTS ENV CUDNN_ROOT ${wheel} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}
    PATH_SUFFIXES include
    NO_CACHE)
  set(${variable} ${found} PARENT_SCOPE)
endfunction()
