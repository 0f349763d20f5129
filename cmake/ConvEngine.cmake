# The CPU sources behind gradops/conv/engine.h.
file(GLOB GRADOPS_CONV_ENGINE CONFIGURE_DEPENDS
  ${GRADOPS_INCLUDE}/gradops/cpu/gemm.cpp ${GRADOPS_INCLUDE}/gradops/cpu/slide*.cpp
  ${GRADOPS_INCLUDE}/gradops/conv/*.cpp)
