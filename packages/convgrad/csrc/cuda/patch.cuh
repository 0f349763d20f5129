// Patches in shared memory, and the correlation of one with another. The output and the weight
// gradient are both that: the kernel of one is the result of the other.
#pragma once

#include <gradops/core/padding.h>
#include <gradops/core/view.h>

#include "crew.cuh"

namespace gradops::convgrad {

// Larger kernels go a part at a time. It also bounds the terms that are added in a row.
inline constexpr int kMostTaps = 32;

// One axis of a patch: what `outputs` outputs, `stride` apart, read through `taps` taps, `dilation`
// apart. It is their whole span or, if most of that would go unread, the outputs for each tap.
struct Footprint {
  int outputs, stride, dilation;
  bool sparse;
  int slots;

  static Footprint of(int outputs, int64_t stride, int taps, int64_t dilation) {
    if (outputs == 1) stride = 1;
    if (taps == 1) dilation = stride;
    const int64_t span = (outputs - 1) * stride + (taps - 1) * dilation + 1;
    const bool sparse = span > outputs * taps;
    return {outputs, int(stride), int(dilation), sparse, int(sparse ? outputs * taps : span)};
  }

  static Footprint plain(int count) { return of(count, 1, 1, 1); }

  __device__ __forceinline__ int output_step() const { return sparse ? 1 : stride; }
  __device__ __forceinline__ int tap_step() const { return sparse ? outputs : dilation; }

  __device__ __forceinline__ int64_t position(int slot) const {
    return sparse ? int64_t{slot % outputs} * stride + int64_t{slot / outputs} * dilation : slot;
  }
};

// One axis of a tensor, read from `origin` on.
struct Line {
  int64_t origin, size, stride;
  PadMode mode = PadMode::kZeros;
};

struct Patch {
  Footprint rows, columns;
  Crew crew;  // That copies it.
  int lane_pitch, column_pitch, row_pitch;

  static Patch of(Footprint rows, Footprint columns, int lanes, bool interleaved) {
    const Crew crew = crew_for(lanes, columns.slots, interleaved);
    if (interleaved) return {rows, columns, crew, 1, lanes, lanes * columns.slots};
    // Odd, to spread the rows over the banks.
    const int row_pitch = columns.slots | 1;
    return {rows, columns, crew, rows.slots * row_pitch, 1, row_pitch};
  }

  GRADOPS_INLINE int64_t elements() const {
    return int64_t{rows.slots} * row_pitch * (crew.interleaved ? 1 : crew.lanes);
  }

  // Each thread passes the plane of its own seat's lane, or null if that lane is idle.
  template <class T>
  __device__ __forceinline__ void stage(Accumulator<T>* patch, Seat seat, const T* plane,
                                        const Line& down, const Line& across) const {
    if (!plane || seat.row >= crew.rows) return;
    for (int column = seat.column; column < columns.slots; column += crew.columns) {
      const int64_t x =
          padded_source(across.origin + columns.position(column), across.size, across.mode);
      Accumulator<T>* const cells = patch + seat.lane * lane_pitch + column * column_pitch;
      for (int row = seat.row; row < rows.slots; row += crew.rows) {
        const int64_t y = padded_source(down.origin + rows.position(row), down.size, down.mode);
        const bool is_zero = x == kZeroPadding || y == kZeroPadding;
        cells[row * row_pitch] = is_zero ? 0 : widen(plane[y * down.stride + x * across.stride]);
      }
    }
  }
};

// sums[r] += the sum over i < count of kernel[i * kernel_step] * x[r * sum_step + i * term_step]
template <int Rows, class Acc>
__device__ __forceinline__ void correlate_column(Acc (&sums)[Rows], const Acc* x, int sum_step,
                                                 int term_step, const Acc* kernel, int kernel_step,
                                                 int count) {
  Acc run[Rows] = {};
  if (Rows > 1 && sum_step == term_step) {
    // The window slides: one new element serves all the rows.
    Acc window[Rows];
#pragma unroll
    for (int r = 1; r < Rows; ++r) window[r] = x[(r - 1) * term_step];
#pragma unroll Rows
    for (int i = 0; i < count; ++i) {
#pragma unroll
      for (int r = 1; r < Rows; ++r) window[r - 1] = window[r];
      window[Rows - 1] = x[(i + Rows - 1) * term_step];
      const Acc factor = kernel[i * kernel_step];
#pragma unroll
      for (int r = 0; r < Rows; ++r) run[r] += factor * window[r];
    }
  } else {
    for (int i = 0; i < count; ++i) {
      const Acc factor = kernel[i * kernel_step];
#pragma unroll
      for (int r = 0; r < Rows; ++r) run[r] += factor * x[r * sum_step + i * term_step];
    }
  }
#pragma unroll
  for (int r = 0; r < Rows; ++r) sums[r] += run[r];
}

}  // namespace gradops::convgrad
