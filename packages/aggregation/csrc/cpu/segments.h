// Bands hold whole rows, which suits a picture but not a long sequence. Such a row is folded into a
// map of short ones, whose views overlap where they are read.
#pragma once

#include <vector>

#include "../params.h"

namespace gradops::aggregation {

enum class Writes { kInput, kWeight, kOutput };

// The problems to run, in order, in place of `p`. For most, that is `p` itself.
std::vector<AggregationParams> segments_of(const AggregationParams& p, Writes writes);

}  // namespace gradops::aggregation
