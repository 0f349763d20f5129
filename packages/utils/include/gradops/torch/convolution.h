// From an op's shapes and geometry to a checked conv::Convolution.
#pragma once

#include <gradops/conv/engine.h>
#include <gradops/torch/tensor.h>

#include <vector>

namespace gradops::conv {

using Shape = std::vector<int64_t>;

// With these limits no position or count overflows.
inline constexpr int64_t kMaxNumber = 1 << 30, kMaxSide = int64_t{1} << 60,
                         kMaxWeights = int64_t{1} << 40;

inline Shape join(int64_t first, int64_t second, Sizes rest) {
  Shape shape{first, second};
  shape.insert(shape.end(), rest.begin(), rest.end());
  return shape;
}

// Returns the spatial sizes of an (N, C, ...) shape.
inline Sizes map_of(Sizes shape) { return shape.slice(2); }

// Returns a view without data of that shape, with 1s for the spatial dimensions that it lacks.
inline View<5> view_shape(Sizes shape, DType dtype) {
  View<5> view{nullptr, dtype, {shape[0], shape[1], 1, 1, 1}, {1, 1, 1, 1, 1}};
  std::ranges::copy(map_of(shape), view.size + 7 - shape.size());
  return view;
}

struct Geometry {
  Sizes stride;
  // The padding before each axis, and then that after each, which may be negative if
  // the mode is zeros.
  Sizes padding;
  Sizes dilation;
  int64_t groups;
  PadMode mode;
};

// Checks the geometry. Returns the convolution, whose views are still unset, and
// its output's shape.
inline std::pair<Convolution, Shape> describe(Sizes input, Sizes weight, const Geometry& g) {
  const size_t dims = input.size() - 2;
  check_list(map_of(input), "the input's size", dims, g.mode != PadMode::kZeros, kMaxSide);
  check_list(map_of(weight), "the kernel's size", dims, 1, kMaxNumber);
  check_list(g.stride, "stride", dims, 1, kMaxNumber);
  check_list(g.dilation, "dilation", dims, 1, kMaxNumber);
  check_list(g.padding, "padding", 2 * dims, g.mode == PadMode::kZeros ? -kMaxNumber : 0,
             kMaxNumber);
  check_list(g.padding.slice(0, dims), "the padding before each axis", dims, 0, kMaxNumber);
  check(g.groups > 0 && weight[0] % g.groups == 0 && input[1] % g.groups == 0 &&
            input[1] / g.groups == weight[1],
        "an input of shape ", input, " and a weight of shape ", weight, " do not make ", g.groups,
        " groups");

  // Nothing else limits the size of a weight that is never allocated, as for a norm.
  double elements = 1;
  for (const int64_t size : weight) elements *= greater(size, 1);
  check(elements <= kMaxWeights, "a weight of shape ", weight, " is too large");

  Convolution p{};
  p.groups = g.groups;
  p.sets = 1;
  Shape output{input[0], weight[0]};
  for (size_t dim = 0; dim < dims; ++dim) {
    const int64_t size = input[2 + dim], kernel = weight[2 + dim];
    const int64_t slack =
        size + g.padding[dim] + g.padding[dims + dim] - (kernel - 1) * g.dilation[dim] - 1;
    check(slack >= 0, "a kernel of ", map_of(weight), " with dilation ", g.dilation,
          " does not fit an input of ", map_of(input), " with padding ", g.padding);
    check(g.mode != PadMode::kReflect || greater(g.padding[dim], g.padding[dims + dim]) < size,
          "padding ", g.padding, " is too large to reflect an input of ", map_of(input));
    output.push_back(slack / g.stride[dim] + 1);
    p.axis[3 - dims + dim] = {size,           output.back(),   kernel, g.stride[dim],
                              g.padding[dim], g.dilation[dim], g.mode};
  }
  return {p, output};
}

inline int64_t total_channels(int64_t each, int64_t count, const char* name) {
  int64_t total = 0;
  check(count >= 0 && !__builtin_mul_overflow(each, count, &total), name,
        " is out of range: ", count);
  return total;
}

// Answers `algorithm_of` for a zero-padded convolution of these shapes.
inline int64_t algorithm_op(Sizes input, Sizes weight, Sizes stride, Sizes padding, Sizes dilation,
                            int64_t groups, ScalarType type, bool channels_last, bool scaled,
                            bool transposed) {
  check(3 <= input.size() && input.size() <= 5 && weight.size() == input.size(),
        "input and weight must both have 3, 4 or 5 dimensions");
  auto [p, output] = describe(input, weight, {stride, padding, dilation, groups, PadMode::kZeros});
  const DType dtype = dtype_of(type, "dtype");
  p.input = view_shape(input, dtype);
  p.weight = view_shape(weight, dtype);
  p.output = view_shape(output, dtype);
  if (!p.input.numel() || !p.output.numel()) return int64_t(Algorithm::kDirect);
  p.input.stride[1] = p.output.stride[1] = channels_last ? 1 : 0;
  return int64_t(algorithm_of(p, scaled, transposed));
}

}  // namespace gradops::conv
