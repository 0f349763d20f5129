#include "prologue.h"

#include <gradops/cpu/activation.h>

namespace gradops::conv {
namespace {

using V = cpu::Vec<float>;

// A row runs along memory, through any number of pixels, or else takes every `stride`th element.
template <class Activate>
GRADOPS_INLINE void copy_row(const Prologue& p, Activate activate, const float* from, float* to,
                             int64_t length, int64_t stride, int64_t channel) {
  const int64_t step = stride == 1 ? 1 : floor_mod(stride, p.channels);
  while (length > 0) {
    // The channels of a run do not wrap around.
    const int64_t left = p.channels - channel;
    const int64_t run =
        step == 0 ? length : lesser(length, step == 1 ? left : ceil_div(left, step));
    const auto copy = [&](int64_t k, auto lanes, auto... strides) GRADOPS_INLINE_LAMBDA {
      const auto of = [&](const float* values) GRADOPS_INLINE_LAMBDA {
        return lanes.load(values + channel + k * step, ((void)strides, step)...);
      };
      const V centred = lanes.load(from + k * stride, strides...) - of(p.centre);
      lanes.store(to + k, activate(centred * of(p.scale) + of(p.shift)));
    };
    if (stride == 1) {
      cpu::for_each_vector_split<V>(run, copy);
      channel = 0;
    } else {
      cpu::for_each_vector<V>(run, [&](int64_t k, auto lanes) { copy(k, lanes, stride); });
      channel = (channel + run * step) % p.channels;
    }
    from += run * stride;
    to += run;
    length -= run;
  }
}

}  // namespace

void copy_through(const Prologue& prologue, const View<3>& from, cpu::Tile<float> to) {
  dispatch_activation(prologue.activation, [&](auto kind) {
    const Prologue p = prologue;  // As a local, it cannot alias the stores.
    const Activate<kind, cpu::VectorMath<float>> activate{p.negative_slope};
    const int64_t length = from.size[2], stride = from.stride[2];
    const int64_t row_step = floor_mod(from.stride[1], p.channels);
    for (int64_t plane = 0; plane < from.size[0]; ++plane) {
      int64_t channel = (from.at<float>(plane) - p.input) % p.channels;
      for (int64_t row = 0; row < from.size[1]; ++row) {
        copy_row(p, activate, from.at<float>(plane, row), to.at(plane, row), length, stride,
                 channel);
        channel += row_step - (channel + row_step >= p.channels ? p.channels : 0);
      }
    }
  });
}

}  // namespace gradops::conv
