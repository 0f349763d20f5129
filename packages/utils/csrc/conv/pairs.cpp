#include "pairs.h"

namespace gradops::conv {
namespace {

using Floats = cpu::Vec<float>;
using Words = cpu::Vec<uint32_t>;
using Halves = cpu::Vec<uint16_t>;

GRADOPS_INLINE Floats joined(Floats first, Floats second) {
  return Floats(Words(first) >> 16 | Words(second));
}

}  // namespace

std::optional<Blocked> as_pairs(const Blocked& tensor, Dim dim) {
  if (tensor.stride[dim] != 1 || reinterpret_cast<uintptr_t>(tensor.data) % 4) return {};
  Blocked words = tensor;
  words.dtype = DType::kFloat32;
  words.size[dim] /= 2;
  for (int other = 0; other < 7; ++other) {
    if (other == dim) continue;
    if (tensor.size[other] > 1 && tensor.stride[other] % 2) return {};
    words.stride[other] /= 2;
  }
  return words;
}

void join_pairs(float* matrix, int64_t rows, int64_t columns) {
  constexpr int kLanes = cpu::kLanes<Floats>;
  if (columns == 1) {
    cpu::for_each_vector_split<Floats>(rows / 2, [=](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
      // The lanes past the end read the vector of slack that all scratch has.
      const Floats a = cpu::load<Floats>(matrix + 2 * k);
      const Floats b = 2 * lanes.count() > kLanes ? cpu::load<Floats>(matrix + 2 * k + kLanes) : a;
      lanes.store(matrix + k, joined(cpu::rearranged<cpu::every_other<0>>(a, b),
                                     cpu::rearranged<cpu::every_other<1>>(a, b)));
    });
    return;
  }
  for (int64_t row = 0; row < rows / 2; ++row) {
    const float* const even = matrix + 2 * row * columns;
    for (int64_t k = 0; k < columns; k += kLanes) {
      cpu::store(matrix + row * columns + k,
                 joined(cpu::load<Floats>(even + k), cpu::load<Floats>(even + columns + k)));
    }
  }
}

bool are_moderate(const float* words, int64_t count) {
  // Doubling a code drops its sign, and leaves its exponent in the high byte. Subtracting 1 then
  // turns a zero into the largest code.
  constexpr uint16_t kLeast = (127 - 56) << 8, kLimit = (127 + 40) << 8;
  Halves least = ~Halves{}, most{};
  cpu::for_each_vector_split<Floats>(count, [&](int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
    const Halves doubled = Halves(lanes.load(words + k)) << 1, lowered = doubled - 1;
    least = lowered < least ? lowered : least;
    most = doubled > most ? doubled : most;
  });
  return !cpu::lane_sum(Words((least < kLeast - 1) | (most >= kLimit)) & 0x10001);
}

}  // namespace gradops::conv
