#include "pointwise.h"

#include <gradops/conv/split_sums.h>
#include <gradops/cpu/column_sums.h>
#include <gradops/cpu/gemm.h>

#include <optional>

namespace gradops::nhwc_conv::pointwise {
namespace {

using namespace conv;

int64_t knob(const char* name, int64_t otherwise) { const char* v = getenv(name); return v ? atol(v) : otherwise; }

// The backward pass keeps the weights and their gradient in the L2 cache, beside two runs.
#define kWeightBytes (knob("WB", 256) << 10)
#define kRunBytes (knob("RB", 96) << 10)

// Rows of pixels that are shorter, and cannot be joined, go to the engine.
constexpr int64_t kFewestPixels = 36;

Blocked blocked(const View<4>& view) { return blocked_features(channels_second(view), 1, 1); }

// The rows of pixels, cut into runs.
class Runs {
 public:
  Runs(const View<4>& x, const View<4>& y)
      : width_(x.size[2]),
        longest_(even_part(width_, pixels_that_fit(x.size[3] + y.size[3], x.dtype))),
        grid_{x.size[0], 1, x.size[1], ceil_div(width_, longest_)} {}

  int64_t count() const { return volume(grid_); }
  int64_t longest() const { return longest_; }

  Blocked of(const Blocked& features, int64_t run) const {
    Index first = index_at(run, grid_);
    first[3] *= longest_;
    return slice_axes(features, first, {1, 1, 1, lesser(longest_, width_ - first[3])});
  }

 private:
  static int64_t pixels_that_fit(int64_t channels, DType dtype) {
    const int64_t pixels = kRunBytes / (channels * size_of(accumulator_of(dtype)));
    return lesser(round_up(greater(pixels, 1), kFewestPixels), 8 * kFewestPixels);
  }

  int64_t width_, longest_;
  Index grid_;
};

// One tensor's runs, as rows in the accumulator's type: in place if it can be, else in scratch.
class Rows {
 public:
  Rows(const View<4>& features, const Runs& runs, int64_t workers, bool may_be_in_place = true)
      : runs_(runs),
        features_(blocked(features)),
        in_place_(may_be_in_place && features.stride[3] == 1 &&
                  features.dtype == accumulator_of(features.dtype)),
        scratch_(whole_vectors(runs.of(features_, 0)),
                 {kGroup, kChannel, kWidth, kHeight, kDepth, kBatch, kBlock},
                 in_place_ || !features.data ? 0 : workers, {kWidth}),
        lines_(runs.count() > workers ? cache_lines(runs.of(features_, 0)) : decltype(lines_){}) {}

  int64_t channels() const { return features_.size[kChannel]; }
  int64_t stride() const { return (in_place_ ? features_ : scratch_.layout()).stride[kWidth]; }
  Blocked operator[](int64_t run) const { return runs_.of(features_, run); }

  Blocked open(int64_t worker, int64_t run) const {
    const Blocked part = (*this)[run];
    if (in_place_) return part;
    return scratch_[worker].slice(kChannel, 0, channels()).slice(kWidth, 0, part.size[kWidth]);
  }

  Blocked read(int64_t worker, int64_t run) const {
    const Blocked rows = open(worker, run);
    if (!in_place_) pack((*this)[run], rows, 1);
    return rows;
  }

  void commit(int64_t worker, int64_t run) const {
    if (!in_place_) unpack(open(worker, run), (*this)[run], 1);
  }

  cpu::Lookahead::Region after(int64_t run) const {
    return {run + 1 < runs_.count() ? (*this)[run + 1].data : nullptr, lines_};
  }

 private:
  static Blocked whole_vectors(Blocked shape) {
    shape.size[kChannel] = round_up(shape.size[kChannel], cpu::lanes_of(accumulator_of(shape.dtype)));
    return shape;
  }

  const Runs& runs_;
  Blocked features_;
  bool in_place_;
  Buffer scratch_;
  std::vector<int64_t> lines_;
};

// {0, 0}, {first, second}, {2 * first, 2 * second}, and so on.
template <class Entry>
std::vector<Entry> multiples(int64_t count, int64_t first, int64_t second) {
  std::vector<Entry> entries(count);
  for (int64_t k = 0; k < count; ++k) entries[k] = {k * first, k * second};
  return entries;
}

// A weight as rows of channels: one for each pixel of `kWidth`, whose channels are the filter's.
Blocked as_rows(const View<4>& weight) {
  return blocked({weight.data,
                  weight.dtype,
                  {1, 1, weight.size[0], weight.size[3]},
                  {0, 0, weight.stride[0], weight.stride[3]}});
}

// The scaled weight, packed to multiply rows of one side's channels into those of the other.
class Matrix {
 public:
  Matrix(const Tensors& t, bool to_outputs, const Runs& runs, const Rows& from, const Rows& to)
      : dtype_(accumulator_of(t.weight.dtype)),
        columns_(to.channels()),
        panel_(cpu::panel_vectors(ceil_div(columns_, lanes())) * lanes()),
        panels_({nullptr, dtype_, {ceil_div(columns_, panel_), 1, panel_, 1, 1, 1, from.channels()}, {}},
                {kGroup, kChannel, kWidth, kHeight, kDepth, kBatch, kBlock}, 1),
        rows_(multiples<cpu::Row>(runs.longest(), from.stride(), to.stride())),
        terms_(multiples<cpu::Term>(from.channels(), 1, panel_)) {
    Blocked weight = as_rows(t.weight), scale = as_rows(broadcast(t.scale, t.weight, 0));
    if (to_outputs) {
      for (Blocked* view : {&weight, &scale}) {
        std::swap(view->size[kChannel], view->size[kWidth]);
        std::swap(view->stride[kChannel], view->stride[kWidth]);
      }
    }
    for (int64_t first = 0; first < columns_; first += panel_) {
      const int64_t count = lesser(panel_, columns_ - first);
      const Blocked panel = panels_[0].slice(kBlock, first / panel_, 1);
      if (count < panel_) clear(panel);
      pack(weight.slice(kChannel, first, count), panel, 1);
      if (scale.data) multiply_by(scale.slice(kChannel, first, count), panel, 1);
    }
  }

  // The vector multiplications of a run.
  double work() const { return double(rows_.size()) * terms_.size() * ceil_div(columns_, lanes()); }

  cpu::Product product(const Blocked& from, const Blocked& to) const {
    return {.dtype = dtype_,
            .a = from.data,
            .b = panels_[0].data,
            .c = to.data,
            .rows = std::span(rows_).first(from.size[kWidth]),
            .terms = terms_,
            .vectors = ceil_div(columns_, lanes()),
            .run = cpu::longest_run(terms_.size()),
            .panel_stride = panels_.layout().stride[kBlock],
            .tail = int(columns_ % lanes())};
  }

 private:
  int64_t lanes() const { return cpu::lanes_of(dtype_); }

  DType dtype_;
  int64_t columns_, panel_;
  Buffer panels_;
  std::vector<cpu::Row> rows_;
  std::vector<cpu::Term> terms_;
};

int64_t workers_for(const Tensors& t) {
  return cpu::workers_for(t.x.numel() * (t.y.size[3] + 8.0) / cpu::lanes_of(t.x.dtype));
}

Buffer pack_bias(const View<1>& bias) {
  const int64_t channels = bias.size[0];
  const Blocked row = blocked({bias.data, bias.dtype, {1, 1, 1, channels}, {0, 0, 0, bias.stride[0]}});
  const Buffer buffer(row.slice(kChannel, 0, round_up(channels, cpu::lanes_of(bias.dtype))),
                      {kGroup, kChannel, kWidth, kHeight, kDepth, kBatch, kBlock}, !!bias.data);
  if (bias.data) clear(buffer[0]), pack(row, buffer[0], 1);
  return buffer;
}

void join_rows(Tensors& t, Tensors& grads) {
  nhwc_conv::join_rows({&t.x, &t.y, &t.residual, &grads.x, &grads.y, &grads.residual});
}

class Backward {
 public:
  Backward(const Tensors& t, const Tensors& grads)
      : grads_(grads),
        workers_(workers_for(t)),
        runs_(t.x, t.y),
        x_(t.x, runs_, workers_, t.x.size[3] % lanes() == 0),
        y_(t.y, runs_, 0),
        dx_(grads.x, runs_, workers_),
        dy_(grads.y, runs_, workers_, !t.y.data),
        residual_(grads.residual, runs_, 0),
        bias_sums_(workers_, grads.bias.data ? t.y.size[3] : 0) {
    if (grads.x.data) weight_.emplace(t, false, runs_, dy_, dx_);
  }

  void run() const {
    if (grads_.weight.data) {
      run_with_weight_gradient();
    } else {
      cpu::parallel_for(workers_, runs_.count(), [&](int64_t worker, int64_t run) {
        cpu::Lookahead ahead = look_past(run);
        take(worker, run, ahead);
      });
    }
    if (!grads_.bias.data) return;
    dispatch_accumulator(grads_.bias.dtype, [&]<class T>(T) {
      for (int64_t k = 0; k < dy_.channels(); ++k) *grads_.bias.at<T>(k) = bias_sums_.total(k);
    });
  }

 private:
  int64_t lanes() const { return cpu::lanes_of(accumulator_of(grads_.y.dtype)); }
  int64_t vectors() const { return ceil_div(x_.channels(), lanes()); }

  cpu::Lookahead look_past(int64_t run) const {
    const int products = !!grads_.x.data + !!grads_.weight.data;
    if (knob("NOAHEAD", 0)) return {};
    return {{x_.after(run), y_.after(run), dx_.after(run), dy_.after(run), residual_.after(run)},
            double(products) * runs_.longest() * dy_.channels() * vectors()};
  }

  // All but the weight's gradient. Returns the gated rows.
  Blocked take(int64_t worker, int64_t run, cpu::Lookahead& ahead) const {
    const Blocked dy = dy_.read(worker, run), y = y_[run];
    if (y.data) gate_by(y, dy, 1);
    if (grads_.residual.data) unpack(dy, residual_[run], 1);
    if (grads_.bias.data) {
      dispatch_accumulator(dy.dtype, [&]<class T>(T) {
        bias_sums_.add(worker, 0, dy_.channels(), dy.at<T>(), dy.size[kWidth], dy_.stride());
      });
    }
    if (weight_) {
      cpu::multiply(weight_->product(dy, dx_.open(worker, run)), ahead);
      dx_.commit(worker, run);
    }
    return dy;
  }

  // Its rows are the output channels, and its vectors run along x's, so a head wastes no lanes.
  void run_with_weight_gradient() const {
    const Blocked result = as_rows(grads_.weight);
    const double pixels = grads_.y.numel() / dy_.channels();
    const int64_t longest_sum = cpu::longest_run(pixels);
    const int64_t period = greater(std::sqrt(pixels) / ceil_div(runs_.longest(), longest_sum), 8);
    const SplitSums sums(1, runs_.count(), period, workers_, [&](int64_t copies) {
      return Buffer(result.slice(kChannel, 0, vectors() * lanes()),
                    {kGroup, kChannel, kWidth, kHeight, kDepth, kBatch, kBlock}, copies);
    });
    const auto rows = multiples<cpu::Row>(dy_.channels(), 1, sums.layout().stride[kWidth]);
    const auto terms = multiples<cpu::Term>(runs_.longest(), dy_.stride(), x_.stride());

    const auto add_run = [&](int64_t worker, int64_t run, const Blocked& sum, bool accumulate) {
      cpu::Lookahead ahead = look_past(run);
      const Blocked dy = take(worker, run, ahead);
      cpu::multiply(cpu::Product{.dtype = dy.dtype,
                                 .a = dy.data,
                                 .b = x_.read(worker, run).data,
                                 .c = sum.data,
                                 .rows = rows,
                                 .terms = std::span(terms).first(dy.size[kWidth]),
                                 .vectors = vectors(),
                                 .run = longest_sum,
                                 .accumulate = accumulate},
                    ahead);
    };
    sums.run(add_run, [&](int64_t, const Blocked& sum) { unpack(sum, result, 1); });
  }

  const Tensors& grads_;
  int64_t workers_;
  Runs runs_;
  Rows x_, y_, dx_, dy_, residual_;
  std::optional<Matrix> weight_;
  cpu::ColumnSums bias_sums_;
};

}  // namespace

bool suits(const Layer& layer, const Tensors& gradients) {
  for (const Axis& axis : layer.geometry.axis) {
    if (axis.kernel > 1 || axis.stride > 1 || axis.padding || axis.input != axis.output) return false;
  }
  Tensors t = layer.tensors, grads = gradients;
  join_rows(t, grads);
  return layer.geometry.groups == 1 &&
         t.weight.numel() * size_of(accumulator_of(t.weight.dtype)) <= kWeightBytes &&
         (t.x.size[2] >= kFewestPixels || t.x.size[0] * t.x.size[1] == 1);
}

void forward(const Layer& layer) {
  Tensors t = layer.tensors, none{};
  join_rows(t, none);
  const int64_t workers = workers_for(t);
  const Runs runs(t.x, t.y);
  const Rows x(t.x, runs, workers), y(t.y, runs, workers), residuals(t.residual, runs, 0);
  const Matrix weight(t, true, runs, x, y);
  const Buffer bias = pack_bias(t.bias);

  cpu::parallel_for(workers, runs.count(), [&](int64_t worker, int64_t run) {
    const Blocked sums = y.open(worker, run);
    Blocked residual = residuals[run];
    if (residual.data && !is_laid_out_like(residual, sums)) pack(residual, sums, 1), residual = sums;
    cpu::Product product = weight.product(x.read(worker, run), sums);
    product.bias = bias[0].data, product.residual = residual.data, product.relu = layer.relu;
    cpu::Lookahead ahead({x.after(run), y.after(run), residuals.after(run)}, weight.work());
    if (knob("NOAHEAD", 0)) ahead = {};
    cpu::multiply(product, ahead);
    y.commit(worker, run);
  });
}

void backward(const Layer& layer, const Tensors& gradients) {
  Tensors t = layer.tensors, grads = gradients;
  join_rows(t, grads);
  Backward(t, grads).run();
}

}  // namespace gradops::nhwc_conv::pointwise
