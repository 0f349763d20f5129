// In channels-last features a group's channels may lie G apart, so a task would use one element of
// each cache line that it loads. Such features are transposed first, a few samples at a time.
#pragma once

#include "../params.h"

namespace gradops::aggregation {

enum class Writes { kInput, kWeight, kOutput };

// Runs `kernel` on the whole of `p`: at once, or in chunks of the batch with planar features.
void run_planar(const AggregationParams& p, Writes writes,
                void (*kernel)(const AggregationParams&));

}  // namespace gradops::aggregation
