// The kernels for short lines. Each line takes one thread, and needs no scan or carry.
#pragma once

#include "fast_items.cuh"

namespace gradops::prodgrad {

template <class Items>
__device__ __forceinline__ void whole_line(const Params& p, Cursor line, bool is_reduction) {
  const Items items(p, line, int(p.steps.size));
  const auto one = Items::identity_prefix().value;
  if constexpr (Items::kBackward) {
    items.write_gradient(one, Items::identity_suffix().value);
  } else if (is_reduction) {
    Items::write_total(p, line, items.prefix().value);
  } else {
    items.write_output(one);
  }
}

// For lines that lie side by side, whose threads' loads coalesce.
template <class Items>
__global__ void __launch_bounds__(kThreads, 2)
    short_columns(const __grid_constant__ Params p, const Cursor origin) {
  cuda::grid_stride(p.lines.size, [&](int64_t index) {
    Cursor line = origin;
    for (int& width : line.width) width = 0;  // So that no code for vectors is compiled.
    line.advance(p.lines, index);
    whole_line<Items>(p, line, Items::is_reduction(p));
  });
}

using Chunk = Packed<uint32_t, 4>;

GRADOPS_INLINE int line_bytes(const Params& p, Operand operand) {
  return int(p.steps.size) * (p.dtype[operand] == DType::kFloat32 ? 4 : 2);
}

// How far into its line the first step lies, in bytes. A reversed line starts at its end.
GRADOPS_INLINE int start_byte(const Params& p, Operand operand) {
  const bool is_reversed = p.steps.dim[0].stride[operand] < 0;
  return is_reversed ? line_bytes(p, operand) - int(size_of(p.dtype[operand])) : 0;
}

// One operand's elements for a block's lines, and their copy in shared memory.
template <int Steps>
class Stage {
 public:
  // Points `line` at this thread's part of the copy.
  __device__ __forceinline__ Stage(const Params& p, Operand operand, int64_t first_line, int lines,
                                   char* shared, Cursor& line)
      : shared_(shared), lines_(lines), line_bytes_(line_bytes(p, operand)) {
    global_ =
        static_cast<char*>(p.data[operand]) + (first_line * line_bytes_ - start_byte(p, operand));
    line.data[operand] = shared + (threadIdx.x * line_bytes_ + start_byte(p, operand));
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

// For lines that lie end to end, such as the rows of an (N, 11) matrix. Neighbouring threads would
// touch scattered words, so a block moves its lines through shared memory in whole chunks.
template <class Items>
__global__ void __launch_bounds__(kThreads, 2)
    short_rows(const __grid_constant__ Params p, const Cursor origin) {
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < p.lines.size;
       first += int64_t{gridDim.x} * kThreads) {
    const int lines = lesser(p.lines.size - first, kThreads);
    const bool exists = int(threadIdx.x) < lines;
    Cursor line = origin;
    line.advance(p.lines.dim[0], first + threadIdx.x);
    const auto stage = [&](Operand operand, char* shared) {
      return Stage<Items::kSteps>(p, operand, first, lines, shared, line);
    };
    const auto input = stage(kInput, cuda::shared_memory<char>());
    input.fill();

    if (Items::is_reduction(p)) {
      __syncthreads();
      if (exists) whole_line<Items>(p, line, true);
    } else {
      const auto result = stage(Items::kBackward ? kGradInput : kOutput, input.end());
      if (Items::kPass == Pass::kScanBackward) stage(kOutput, result.end()).fill();
      __syncthreads();
      if (exists) whole_line<Items>(p, line, false);
      __syncthreads();
      result.drain();
    }
    __syncthreads();
  }
}

// The shared memory that `short_rows` needs, or 0 if an operand is not dense and aligned.
inline int64_t staged_bytes(const Params& p) {
  int64_t bytes = 0;
  for (const Operand operand : {kInput, kOutput, kGradInput}) {
    if (operand == kOutput && p.readout == Readout::kTotal) continue;
    if (operand == kGradInput && !p.backward) continue;
    const int64_t stride = p.steps.dim[0].stride[operand];
    const auto lowest = reinterpret_cast<uintptr_t>(p.data[operand]) - start_byte(p, operand);
    if (p.lines.rank > 1 || p.lines.dim[0].stride[operand] != p.steps.size) return 0;
    if ((stride != 1 && stride != -1) || lowest % sizeof(Chunk)) return 0;
    bytes += kThreads * line_bytes(p, operand);
  }
  return bytes;
}

// Launches one of these kernels if it suits the call, and returns whether it did.
template <Pass Kind>
bool try_short_lines(const Params& p, Stream stream) {
  using Small = FastItems<Kind, 8>;
  using Medium = FastItems<Kind, 16>;
  using Large = FastItems<Kind, 32>;
  const auto launch = [&](auto kernel, int64_t bytes) {
    cuda::launch(kernel, {ceil_div(p.lines.size, kThreads), kThreads, bytes, stream}, p, Cursor(p));
    return true;
  };
  const int64_t steps = p.steps.size;
  if (p.steps.rank > 1 || steps > Large::kSteps) return false;
  if (p.lines_are_adjacent()) {
    if (steps <= Small::kSteps) return launch(short_columns<Small>, 0);
    return launch(steps <= Medium::kSteps ? short_columns<Medium> : short_columns<Large>, 0);
  }
  const int64_t bytes = staged_bytes(p);
  if (bytes == 0 || steps > Medium::kSteps) return false;
  return launch(steps <= Small::kSteps ? short_rows<Small> : short_rows<Medium>, bytes);
}

}  // namespace gradops::prodgrad
