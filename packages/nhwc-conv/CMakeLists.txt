cmake_minimum_required(VERSION 3.25...4.1)
project(nhwc_conv LANGUAGES CXX)

# `cmake` and `include` are links into the monorepo, and copies in an sdist.
set(GRADOPS_INCLUDE ${PROJECT_SOURCE_DIR}/include)
include(cmake/Gradops.cmake)

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
gradops_add_libraries(CPU ${cpu_sources} ${GRADOPS_CONV_ENGINE} CUDA ${cuda_sources})
