// Prefetches what the next task will touch, a little at a time, while this one multiplies. Without
// it a task waits for memory as it packs, and then leaves memory idle as it computes.
#pragma once

#include <gradops/cpu/simd.h>

#include <span>

namespace gradops::cpu {

inline constexpr int64_t kCacheLine = 64;

class Lookahead {
 public:
  // Cache lines, as byte offsets from an address. They need not all exist.
  struct Region {
    const void* base = nullptr;
    std::span<const int64_t> lines;
  };

  Lookahead() = default;

  // Spreads both regions over `work` vector multiplications.
  Lookahead(Region first, Region second, double work)
      : streams_{stream(first, work), stream(second, work)} {}

  GRADOPS_INLINE void advance(int64_t work) {
    for (Stream& stream : streams_) {
      stream.due += work * stream.rate;
      const int64_t end = lesser(stream.due >> kFractionBits, stream.count);
      for (int64_t line = stream.done; line < end; ++line)
        prefetch(stream.base, stream.lines[line]);
      stream.done = end;
    }
  }

 private:
  static constexpr int kFractionBits = 20;

  struct Stream {
    const char* base;
    const int64_t* lines;
    int64_t count, done, rate, due;
  };

  static Stream stream(Region region, double work) {
    const int64_t count = region.base ? region.lines.size() : 0;
    const int64_t rate = count / (work + 1) * (1 << kFractionBits);
    return {static_cast<const char*>(region.base), region.lines.data(), count, 0, rate, 0};
  }

  Stream streams_[2] = {};
};

}  // namespace gradops::cpu
