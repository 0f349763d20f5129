// Moves a shifted window's weights between their stored order and the window's (see `Axis`).
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "../params.h"

namespace gradops::aggregation {

enum class Order { kWindow, kStored };

// For sheets of (taps, pitch), each a row of outputs. It does nothing unless the window shifts.
class Rotation {
 public:
  Rotation(const AggregationParams& p, int64_t pitch)
      : p_(p), line_(p.window.columns.kernel * pitch) {
    const Axis& columns = p.window.columns;
    for (int w = 0; columns.shifts && w < columns.output; ++w) {
      const int steps = columns.rotation(w), cycles = steps ? std::gcd(columns.kernel, steps) : 0;
      for (int start = 0; start < cycles; ++start) {
        for (int to = start, from; (from = columns.rotated(to, steps)) != start; to = from) {
          swaps_.emplace_back(to * pitch + w, from * pitch + w);
        }
      }
    }
  }

  // The columns of one tap row.
  template <class Acc>
  void of_line(Order order, Acc* line) const {
    const auto swap = [line](auto places) { std::swap(line[places.first], line[places.second]); };
    if (order == Order::kWindow) std::for_each(swaps_.begin(), swaps_.end(), swap);
    if (order == Order::kStored) std::for_each(swaps_.rbegin(), swaps_.rend(), swap);
  }

  template <class Acc>
  void of_sheet(Order order, int slice, int row, Acc* sheet) const {
    const Axis& rows = p_.window.rows;
    if (!p_.window.columns.shifts) return;
    const auto steps = [order](const Axis& axis, int out) {
      return order == Order::kWindow ? axis.rotation(out) : axis.kernel - axis.rotation(out);
    };
    const int64_t plane = rows.kernel * line_;
    Acc* const end = sheet + p_.depth.kernel * plane;
    std::rotate(sheet, sheet + steps(p_.depth, p_.depth_of(slice)) * plane, end);
    for (Acc* taps = sheet; taps < end; taps += plane) {
      std::rotate(taps, taps + steps(rows, row) * line_, taps + plane);
    }
    for (Acc* line = sheet; line < end; line += line_) of_line(order, line);
  }

 private:
  const AggregationParams& p_;
  int64_t line_;
  std::vector<std::pair<int64_t, int64_t>> swaps_;
};

}  // namespace gradops::aggregation
