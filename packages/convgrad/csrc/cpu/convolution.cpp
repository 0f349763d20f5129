// Every CPU kernel is a call of the shared engine.
#include <gradops/conv/engine.h>

#include "../params.h"

namespace gradops::convgrad {

void output(const Convolution& p, Stream) { conv::write_output(p); }

void grad_input(const Convolution& p, Stream) { conv::write_input(p); }

void grad_weight(const GradWeightParams& p, Stream) {
  if (p.norms.data) return conv::write_weight_norms(p.convolution, p.norms);
  conv::write_weight(p.convolution);
}

// A bias is the weight of a 1x1 convolution of a channel of ones.
void grad_bias(const GradBiasParams& p, Stream) {
  const View<5>& dy = p.grad_output;
  dispatch(dy.dtype, [&]<class T>(T) {
    T one = narrow<T>(1);
    conv::write_weight({
        .axis = {{dy.size[2], dy.size[2]}, {dy.size[3], dy.size[3]}, {dy.size[4], dy.size[4]}},
        .groups = 1,
        .sets = p.sets(),
        .input = {&one, dy.dtype, {dy.size[0], 1, dy.size[2], dy.size[3], dy.size[4]}, {}},
        .weight = {p.grad_bias.data, dy.dtype, {p.grad_bias.size[0], 1, 1, 1, 1}, {1}},
        .output = dy,
        .bias = {},
    });
  });
}

}  // namespace gradops::convgrad
