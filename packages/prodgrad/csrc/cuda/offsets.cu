#include "offsets.cuh"

#include <gradops/cuda/assert.cuh>
#include <gradops/cuda/launch.cuh>

#include "elements.cuh"

namespace gradops::prodgrad {
namespace {

using cuda::kThreads;

template <class Float>
__global__ void write_empty_totals(const __grid_constant__ Params p) {
  cuda::grid_stride(p.segments.count * p.lines.size, [&](int64_t segment) {
    const int64_t line = cuda::peel(segment, p.lines.size);
    if (p.segments.bound(segment) < p.segments.bound(segment + 1)) return;
    const int64_t offset =
        p.lines.offset(line, kOutput) + segment * p.segments.totals.stride[kOutput];
    at_element<Float>(p, kOutput, offset,
                      [&]<class T>(T* to) { *to = narrow<T>(p.empty_result()); });
  });
}

__global__ void assert_valid(const Offsets segments) {
  cuda::grid_stride(segments.count + 1, [&](int64_t k) {
    assert(segments.is_valid(k) && "offsets must not decrease, and must lie within the input");
  });
}

}  // namespace

void check_offsets(const Offsets& segments, Stream stream) {
  cuda::launch(assert_valid, {ceil_div(segments.count + 1, kThreads), kThreads, 0, stream},
               segments);
}

void finish_segments(const Params& p, Stream stream) {
  if (p.readout == Readout::kTotal && !p.backward) {
    const bool is_double = p.dtype[kInput] == DType::kFloat64;
    cuda::launch(is_double ? write_empty_totals<double> : write_empty_totals<float>,
                 {ceil_div(p.segments.count * p.lines.size, kThreads), kThreads, 0, stream}, p);
  }
  check_offsets(p.segments, stream);
}

}  // namespace gradops::prodgrad
