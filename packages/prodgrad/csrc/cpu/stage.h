// Presents a block of the tensors as matrices of T: in place if it can, and through a worker's
// scratch if not. Dtypes and strides end here.
#pragma once

#include "plan.h"

namespace gradops::prodgrad {

template <class T>
class Stage {
 public:
  static int64_t scratch_bytes(const Params& p, const Plan& plan);

  Stage(const Params& p, const Plan& plan, char* scratch);

  // The matrix that stands for an operand's part of a block. The next block to come is `onward`
  // blocks further along the same lines or, if that is 0, the one that follows this bundle.
  Matrix<T> read(Operand operand, const Bundle& block, int onward) const;

  // The same for the result, without its contents.
  Matrix<T> open(const Bundle& block, int onward) const;

  // Makes the result hold what was written to the matrix that `open` gave.
  bool is_in_place(const Matrix<T>& result) const { return result.data != scratch(p_.result()); }
  void commit(const Bundle& block) const;

  void write_empty_result(const Bundle& block) const;

  // Where the block's segments start and end.
  const int64_t* bounds(const Bundle& block) const;

  // An operand's totals, with one for each line of each slot.
  T* totals(Operand operand) const {
    return scratch(kOperands) + (operand != kOutput) * totals_size_;
  }
  const T* read_totals(Operand operand, const Bundle& bundle, T absent) const;
  void write_totals(const Bundle& bundle) const;

 private:
  T* scratch(int operand) const { return cells_[operand]; }
  Matrix<T> laid_out(T* cells, Panel panel, Range steps) const;
  Matrix<T> locate(Operand operand, const Bundle& block, int onward) const;

  template <bool Inward>
  void move(Operand operand, T* cells, Panel panel, const Axis& axis, Range steps) const;

  const Params& p_;
  const Plan& plan_;
  int64_t* bounds_;
  T* cells_[kOperands + 1];  // An array for each operand, and then the totals.
  int64_t totals_size_;
  Axis segments_;
};

}  // namespace gradops::prodgrad
