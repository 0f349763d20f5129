// The kernel for short lines that lie end to end, such as the rows of an (N, 11) matrix. Each takes
// one thread, and needs no scan. Neighbouring threads would touch scattered words, so a block moves
// its lines through shared memory in whole vectors.
#pragma once

#include "fast_items.cuh"

namespace gradops::prodgrad {

using Chunk = Packed<uint32_t, 4>;

// One operand's elements for a block's lines, and their copy in shared memory.
template <int Steps>
class Stage {
 public:
  // How far into its line the first step lies, in bytes. A reversed line starts at its end.
  static GRADOPS_INLINE int start(const Params& p, Operand operand) {
    const bool is_reversed = p.steps.dim[0].stride[operand] < 0;
    return is_reversed ? line_bytes(p, operand) - int(size_of(p.dtype[operand])) : 0;
  }

  static GRADOPS_INLINE int line_bytes(const Params& p, Operand operand) {
    return int(p.steps.size) * (p.dtype[operand] == DType::kFloat32 ? 4 : 2);
  }

  // Points `line` at this thread's part of the copy.
  __device__ __forceinline__ Stage(const Params& p, Operand operand, int64_t first_line, int lines,
                                   char* shared, Cursor& line)
      : shared_(shared), lines_(lines), line_bytes_(line_bytes(p, operand)) {
    global_ = static_cast<char*>(p.data[operand]) + (first_line * line_bytes_ - start(p, operand));
    line.data[operand] = shared + (threadIdx.x * line_bytes_ + start(p, operand));
    line.offset[operand] = 0;
  }

  __device__ __forceinline__ char* end() const { return shared_ + kThreads * line_bytes_; }
  __device__ __forceinline__ void fill() const { copy(shared_, global_); }
  __device__ __forceinline__ void drain() const { copy(global_, shared_); }

 private:
  __device__ __forceinline__ void copy(char* to, const char* from) const {
    constexpr int kMost = Steps * sizeof(float) / sizeof(Chunk);
    const unsigned bytes = lines_ * line_bytes_, chunks = bytes / sizeof(Chunk);
    Chunk held[kMost];
#pragma unroll
    for (int k = 0; k < kMost; ++k) {
      const Chunk* const own = reinterpret_cast<const Chunk*>(from) + threadIdx.x;
      if (threadIdx.x + k * kThreads < chunks) held[k] = own[k * kThreads];
    }
#pragma unroll
    for (int k = 0; k < kMost; ++k) {
      Chunk* const own = reinterpret_cast<Chunk*>(to) + threadIdx.x;
      if (threadIdx.x + k * kThreads < chunks) own[k * kThreads] = held[k];
    }
    // The last block may end within a chunk.
    const unsigned rest = chunks * sizeof(Chunk) + threadIdx.x;
    if (rest < bytes) to[rest] = from[rest];
  }

  char *global_, *shared_;
  int lines_, line_bytes_;
};

template <Pass Kind, int Steps>
__global__ void __launch_bounds__(kThreads, 4) scan_short_lines(const __grid_constant__ Params p) {
  using Items = FastItems<Kind, Steps>;
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < p.lines.size;
       first += int64_t{gridDim.x} * kThreads) {
    const int lines = lesser(p.lines.size - first, kThreads), steps = p.steps.size;
    const bool exists = int(threadIdx.x) < lines;
    Cursor line(p);
    line.advance(p.lines.dim[0], first + threadIdx.x);
    const auto stage = [&](Operand operand, char* shared) {
      return Stage<Steps>(p, operand, first, lines, shared, line);
    };
    const auto input = stage(kInput, cuda::shared_memory<char>());
    input.fill();

    if (Items::is_reduction(p)) {
      __syncthreads();
      if (exists) Items::write_total(p, line, Items(p, line, steps).prefix().value);
    } else {
      const auto result = stage(Items::kBackward ? kGradInput : kOutput, input.end());
      if (Kind == Pass::kScanBackward) stage(kOutput, result.end()).fill();
      __syncthreads();
      const auto one = Items::identity_prefix().value;
      if constexpr (Items::kBackward) {
        if (exists) Items(p, line, steps).write_gradient(one, Items::identity_suffix().value);
      } else {
        if (exists) Items(p, line, steps).write_output(one);
      }
      __syncthreads();
      result.drain();
    }
    __syncthreads();
  }
}

// Launches the kernel if it suits the call, and returns whether it did.
template <Pass Kind>
bool try_short_lines(const Params& p, Stream stream) {
  constexpr int kMostSteps = 16;
  if (p.steps.size > kMostSteps || p.steps.rank > 1 || p.lines.rank > 1) return false;
  const bool is_total = p.readout == Readout::kTotal;
  int64_t bytes = 0;
  for (const Operand operand : {kInput, kOutput, kGradInput}) {
    if ((operand == kOutput && is_total) || (operand == kGradInput && !p.backward)) continue;
    const int64_t stride = p.steps.dim[0].stride[operand];
    const auto lowest = reinterpret_cast<uintptr_t>(p.data[operand]) - Stage<8>::start(p, operand);
    if (stride != 1 && stride != -1) return false;
    if (p.lines.dim[0].stride[operand] != p.steps.size || lowest % sizeof(Chunk)) return false;
    bytes += kThreads * Stage<8>::line_bytes(p, operand);
  }
  const bool is_half = p.steps.size <= kMostSteps / 2;
  cuda::launch(is_half ? scan_short_lines<Kind, kMostSteps / 2> : scan_short_lines<Kind, kMostSteps>,
               {ceil_div(p.lines.size, kThreads), kThreads, bytes, stream}, p);
  return true;
}

}  // namespace gradops::prodgrad
