cmake_minimum_required(VERSION 3.25...4.1)
project(prodgrad LANGUAGES CXX)

include(cmake/Gradops.cmake)

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
gradops_add_libraries(CPU ${cpu_sources} CUDA ${cuda_sources})

# With no fused multiply-add, the fast and the extended-range path round alike, so a line's values
# do not depend on whether a neighbour sends it down the latter. Compositing has only one path.
list(FILTER cpu_sources EXCLUDE REGEX "/render\\.cpp$")
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
