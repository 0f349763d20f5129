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

// Lines that lie side by side: a rectangle in the two fastest dimensions of the lines' axis.
struct Panel {
  int64_t first;
  int64_t lines, planes;
};

// What is swept together. If it has several segments, it fits in one block.
struct Bundle {
  Panel panel;
  Range steps;
  Range segments;
};

// Which way vectors run, and the most that a block holds.
class Plan {
 public:
  // It may reorder the dimensions of the lines.
  Plan(Params& p, int64_t workers);

  bool along;
  int64_t planes, lines, steps, segments;
  int64_t panels;

  Panel panel(int64_t k) const;
  Panel largest_panel() const { return {0, lines, planes}; }

  int64_t cells() const { return planes * (along ? lines : round_up(lines, kLanes)) * steps; }
  int64_t slots(Panel panel, int64_t segments) const {
    return panel.planes * (along ? panel.lines : ceil_div(panel.lines, kLanes)) * segments;
  }

 private:
  int64_t run_, stack_;  // The sizes of the two dimensions.
};

}  // namespace gradops::prodgrad
