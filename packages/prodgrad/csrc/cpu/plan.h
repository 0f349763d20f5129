// How the work is cut up.
#pragma once

#include "block.h"

namespace gradops::prodgrad {

struct Range {
  int64_t first, count;

  // The k-th piece of that size, which may be empty.
  Range piece(int64_t k, int64_t size) const {
    const int64_t start = lesser(k * size, count);
    return {first + start, lesser(size, count - start)};
  }
};

// Lines that are swept together. If they have several segments, they fit in one block.
struct Bundle {
  Range lines;
  Range steps;
  Range segments;
};

// Which way vectors run, and the most that a block holds.
struct Plan {
  bool along;
  int64_t lines, steps, segments;

  Plan(const Params& p, int64_t workers);

  int64_t cells() const { return (along ? lines : round_up(lines, kLanes)) * steps; }
  int64_t slots(int64_t lines, int64_t segments) const {
    return (along ? lines : ceil_div(lines, kLanes)) * segments;
  }
};

}  // namespace gradops::prodgrad
