// How the recurrence's work is divided. A thread holds a run of consecutive steps, and a group of
// threads a tile of consecutive runs. A group walks one item, tile by tile. An item is a segment of
// a line, or a chunk of that if lines are too few to fill the GPU.
#pragma once

#include <gradops/cuda/launch.cuh>

#include "../recurrence.h"
#include "offsets.cuh"

namespace gradops::prodgrad::recurrence {

inline constexpr int kLogRun = 3, kRun = 1 << kLogRun;

// In a block. float64 needs twice the registers.
GRADOPS_INLINE constexpr int most_threads(DType dtype) {
  return dtype == DType::kFloat64 ? 256 : 512;
}

// An operand, whose strides are in bytes. The steps are in the scan's order.
struct Strided {
  char* data;
  DType dtype;
  bool is_packed;  // Every run is contiguous, and aligned for vectors.
  int64_t origin;  // From `data` to step 0.
  int64_t step, round;
};

// Where a segment of a line is. It has the steps from `begin` to `end`.
struct Line {
  char* data[kOperands];
  int64_t begin, end;
};

struct Plan {
  bool backward, reverse;
  Strided operand[kOperands];
  Axis lines;  // Its strides are in bytes.
  int64_t steps;
  int64_t skew;  // The number of the first step. It keeps the runs of a reversed line aligned.
  Offsets offsets;
  int64_t segments, chunks;

  // If gates are broadcast, the operand kGradGates holds partial sums. Along the steps, each item
  // has one sum. Otherwise a group takes `rounds` lines that share gates, and adds up their terms.
  // Dimension `shared_dim` of the lines, which had `shared_size`, is that many times shorter.
  bool sums_steps;
  int rounds, shared_dim;
  int64_t shared_size;

  // A group has 2^log_ways threads, which are 2^log_apart apart in their block.
  int log_ways, log_apart, threads;
  int64_t blocks;

  void* peaks;        // (segments, lines, chunks)
  void* summaries;    // (rounds, segments, lines, chunks), for states and then for adjoints
  void* checkpoints;  // (tiles, lines): the state that enters each tile

  GRADOPS_INLINE bool has(Operand k) const { return operand[k].data; }
  GRADOPS_INLINE int log_tile() const { return log_ways + kLogRun; }
  GRADOPS_INLINE int64_t items() const { return segments * lines.size * chunks; }
  GRADOPS_INLINE int64_t tiles_in(int64_t count) const {
    return (count + (1 << log_tile()) - 1) >> log_tile();
  }

  // Sets the addresses of a line's step 0. Returns whether there is such a line in this round.
  __device__ __forceinline__ bool locate(int64_t index, int round, Line& line) const {
    bool exists = true;
#pragma unroll
    for (int k = 0; k < kOperands; ++k)
      line.data[k] = operand[k].data + operand[k].origin + round * operand[k].round;
#pragma unroll 1
    for (int d = 0; d < lines.rank; ++d) {
      const Dim& dim = lines.dim[d];
      const int64_t place = d + 1 < lines.rank ? cuda::peel(index, dim.size) : index;
      if (d == shared_dim) exists = place + round * dim.size < shared_size;
#pragma unroll
      for (int k = 0; k < kOperands; ++k) line.data[k] += place * dim.stride[k];
    }
    return exists;
  }

  // Sets the line's steps to those of the rows from `begin` to `end`.
  __device__ __forceinline__ void set_rows(Line& line, int64_t begin, int64_t end) const {
    line.begin = reverse ? steps + skew - end : begin;
    line.end = reverse ? steps + skew - begin : end;
  }

  __device__ __forceinline__ int64_t bound(int64_t segment) const {
    return offsets.offsets ? clamped(offsets.offset(segment), steps) : segment * steps;
  }
};

// Says how to add up the partial sums of broadcast gates' gradients.
struct GateSums {
  enum { kPartial, kResult };
  AxisOf<2> kept, summed;
  void* result;
  DType dtype;
};

// The plan has no workspace yet. That includes the partial sums, if there are any.
Plan plan_of(const Params& p, GateSums& sums);

// Scans the lines again whose peaks are too high, and zeroes the steps that are in no segment.
void finish(const Plan& plan, DType dtype, double gate, Stream stream);

}  // namespace gradops::prodgrad::recurrence
