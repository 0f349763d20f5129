cmake_minimum_required(VERSION 3.25...4.1)
project(convgrad LANGUAGES CXX)

include(cmake/Gradops.cmake)
include(cmake/ConvEngine.cmake)

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
gradops_add_libraries(CPU ${cpu_sources} ${GRADOPS_CONV_ENGINE} CUDA ${cuda_sources})
