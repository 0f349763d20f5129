// The columns that read an input pixel are the same in every row that does. So a gathering thread
// lists a batch of them once, and then has that many loads in flight for each row.
#pragma once

#include <gradops/cuda/launch.cuh>

#include "../window.h"

namespace gradops::aggregation {

inline constexpr int kReaders = 8, kGatherThreads = 128;

// A thread's list, with `Offsets` numbers for each reader. Registers could not hold it.
template <int Offsets>
struct Readers {
  static constexpr int64_t kSharedBytes = kGatherThreads * kReaders * Offsets * sizeof(int64_t);

  int count;

  static __device__ __forceinline__ int64_t& offset(int reader, int which = 0) {
    return cuda::shared_memory<int64_t>()[(reader * Offsets + which) * kGatherThreads +
                                          threadIdx.x];
  }

  // For each batch of the readers of `index`, each of them `phases` times over: calls
  // note(k, out, tap, phase) for the k-th, and then use(the batch).
  template <class Note, class Use>
  static __device__ __forceinline__ void for_each_batch(const Axis& axis, int index, int phases,
                                                        Note&& note, Use&& use) {
    Axis::Reader reader = axis.before_readers(index);
    int phase = 0;
    for (bool has_more = axis.advance(reader); has_more;) {
      Readers batch{0};
#pragma unroll 1
      while (has_more && batch.count < kReaders) {
        note(batch.count++, reader.out, reader.tap, phase);
        if (++phase == phases) phase = 0, has_more = axis.advance(reader);
      }
      use(batch);
    }
  }
};

}  // namespace gradops::aggregation
