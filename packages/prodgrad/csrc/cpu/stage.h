// Presents a block of each operand as a Matrix<T>: in place if its dtype and strides allow, and
// otherwise through a copy in the worker's scratch. So the microkernels see no other dtype or
// layout.
#pragma once

#include "plan.h"

namespace gradops::prodgrad {

template <class T>
class Stage {
 public:
  static int64_t scratch_bytes(const Params& p, const Plan& plan);

  Stage(const Params& p, const Plan& plan, char* scratch);

  // An operand's part of a block. `next_block` says what to prefetch: 1 or -1 for the neighbouring
  // block of the same lines, or 0 for the region after this one.
  Matrix<T> read(Operand operand, const Region& block, int next_block) const;

  // The matrix to write the block's result to. Its contents are undefined.
  Matrix<T> open(const Region& block, int next_block) const;

  bool is_in_place(const Matrix<T>& result) const { return result.data != scratch(p_.result()); }

  // Copies the matrix from `open` to the result tensor. Call it only if that is not in place.
  void commit(const Region& block) const;

  void write_empty_result(const Region& block) const;

  // Where the block's segments start and end.
  const int64_t* bounds(const Region& block) const;

  // Scratch for an operand's totals, with one for each line of each slot.
  T* totals(Operand operand) const {
    return scratch(kOperands) + (operand != kOutput) * totals_size_;
  }

  // If the operand is null, every total is `if_null`.
  const T* read_totals(Operand operand, const Region& region, T if_null) const;
  void write_totals(const Region& region) const;

  // The matrix to write unsegmented totals to: the output itself, or else `totals(kOutput)`.
  Matrix<T> open_totals(const Region& region) const;

 private:
  T* scratch(int operand) const { return buffers_[operand]; }
  Matrix<T> scratch_matrix(Operand operand, Panel panel, Range steps) const;
  Matrix<T> locate(Operand operand, const Region& block, int next_block) const;

  template <bool ToScratch>
  void transfer(Operand operand, Panel panel, const Axis& axis, Range steps) const;

  const Params& p_;
  const Plan& plan_;
  int64_t* bounds_;
  T* buffers_[kOperands + 1];  // An array for each operand, and then the totals.
  int64_t totals_size_;
  Axis segments_;
};

}  // namespace gradops::prodgrad
