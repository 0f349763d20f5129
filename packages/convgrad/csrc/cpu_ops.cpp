// The op that only the CPU library has: routing asks it about the engine's own decision.
#include <gradops/torch/convolution.h>
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_IMPL(convgrad, CPU, library) {
  library.impl("_algorithm", TORCH_BOX(&gradops::conv::algorithm_op));
}
