// Checks offsets, and divides their segments among workers.
#pragma once

#include <stdexcept>
#include <string>

#include "../lines.h"

namespace gradops::prodgrad {

// The cost of starting a segment, in steps.
inline constexpr int64_t kSegmentCost = 16;

inline void check_offsets(const Offsets& segments) {
  for (int64_t k = 0; k <= segments.count; ++k) {
    if (segments.is_valid(k)) continue;
    const auto entry = [&](int64_t k) {
      return "offsets[" + std::to_string(k) + "] is " + std::to_string(segments.offset(k));
    };
    throw std::runtime_error("offsets must not decrease, and must lie from 0 to the input's " +
                             std::to_string(segments.steps) + " rows, but " +
                             (k ? entry(k - 1) + " and " : "") + entry(k));
  }
}

// Returns where a worker's run of segments starts, so that all the runs cost the same.
inline int64_t first_segment(const Offsets& segments, int64_t worker, int64_t workers) {
  const auto cost = [&](int64_t k) {
    return segments.bound(k) - segments.bound(0) + k * kSegmentCost;
  };
  const int64_t target = ceil_div(cost(segments.count), workers) * worker;
  return bisect(0, segments.count, [&](int64_t k) { return cost(k) <= target; });
}

}  // namespace gradops::prodgrad
