#include <gradops/core/sum.h>

#include "shares.cuh"

namespace gradops::convgrad {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads) add_shares(const Shares shares) {
  const auto* const partial = static_cast<const Accumulator<T>*>(shares.partial);
  cuda::grid_stride(shares.elements, [&](int64_t offset) {
    Sums<Accumulator<T>> sum;
    for (int64_t share = 0; share < shares.count; ++share) {
      sum.add(partial[share * shares.elements + offset]);
    }
    static_cast<T*>(shares.result)[offset] = narrow<T>(sum.total());
  });
}

}  // namespace

Shares Shares::of(void* result, DType dtype, int64_t elements, int64_t blocks, int64_t work,
                  const Workspace& workspace) {
  const int64_t count = lesser(ceil_div(kEnoughBlocks, blocks), work);
  const int64_t bytes = count * elements * size_of(accumulator_of(dtype));
  return {count, elements, result, count > 1 ? workspace(bytes) : nullptr};
}

void Shares::finish(DType dtype, Stream stream) const {
  if (count == 1) return;
  dispatch(dtype, [&]<class T>(T) {
    cuda::launch(add_shares<T>, {ceil_div(elements, kThreads), kThreads, 0, stream}, *this);
  });
}

}  // namespace gradops::convgrad
