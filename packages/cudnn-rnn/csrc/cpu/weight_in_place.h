// A weight that is multiplied where it lies, for a call too short to repay packing it.
#pragma once

#include "packed_matrix.h"

namespace gradops::rnn {

// Which of a layer's weights are faster in place.
enum class InPlace { kNone, kRecurrent, kAll };

InPlace weights_in_place(const Layer& layer, bool is_backward);

// It stands in for a forward `PackedWeight`. The weight's rows must be contiguous.
template <class T>
class WeightInPlace {
 public:
  static WeightInPlace forward(const View<2>& weight, const View<1>& bias, int gates,
                               Columns columns) {
    return {weight, bias, gates, columns};
  }

  static void pack(std::initializer_list<const std::vector<WeightInPlace>*>) {}

  // Writes only the `index`-th of `splits` ranges of each gate's columns.
  void multiply(const T* a, std::span<const cpu::Row> rows, T* c, int64_t index = 0,
                int64_t splits = 1) const;

  View<2> weight;
  View<1> bias;
  int gates;
  Columns columns;
};

// It stands in for a backward `PackedWeight`. The weight's rows must be contiguous.
template <class T>
class BackwardWeightInPlace {
 public:
  static BackwardWeightInPlace backward(const View<2>& weight, int gates, Columns columns) {
    return {weight.slice(1, columns.begin, columns.valid), gates};
  }

  static void pack(std::initializer_list<const std::vector<BackwardWeightInPlace>*>) {}

  int64_t panels() const { return ceil_div(weight.size[1], kAlign); }

  Columns split(int64_t index, int64_t splits) const {
    return Columns::split(weight.size[1], index, splits);
  }

  void multiply(const T* a, std::span<const cpu::Row> rows, T* c) const {
    multiply_columns(a, rows, c, split(0, 1));
  }

  void multiply_columns(const T* a, std::span<const cpu::Row> rows, T* c, Columns columns,
                        WriteMode mode = {}) const;

  View<2> weight;
  int gates;
};

}  // namespace gradops::rnn
