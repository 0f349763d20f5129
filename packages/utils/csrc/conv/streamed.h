// Dense layers whose weights stream through the cache: a worker packs a small piece of them, and
// multiplies all the pixels of its box by it at once. On a small map, packing all the weights first
// would take as long as multiplying them.
//
// Each tap is a product of its own, over only the pixels for which it misses the padding. Where the
// processor has them, bfloat16 layers of any size take dot products of pairs (pairs.h).
#pragma once

#include <gradops/conv/engine.h>

#include <optional>

namespace gradops::conv::streamed {

// kStreamed or kPairs, if these kernels take the output or, if `transposed`, the input, and are the
// fastest for it.
std::optional<Algorithm> algorithm_of(const Convolution& p, bool scaled, bool transposed);

void write_features(const Convolution& p, const Fusion& fusion, bool transposed,
                    Algorithm algorithm);

}  // namespace gradops::conv::streamed
