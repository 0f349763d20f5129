// The loops of the 1x1 kernels, and the rules that choose them. With x and y as (pixels, channels)
// matrices, a task computes one tile's part of
//
//   y = x * weight^T        dx = dy * weight        dweight = dy^T * x
//
// Backward, it masks the tile of dy by the ReLU once, and feeds that to every gradient.
#include "pointwise.h"

#include <gradops/cpu/column_sums.h>

#include <optional>

#include "pointwise_weights.h"
#include "split_k.h"

namespace gradops::conv::pointwise {
namespace {

// Every tile goes through all the weights and their gradient. With more weights than this, the
// general kernels win, because their larger boxes reuse each weight more often.
constexpr int64_t kMaxWeightBytes = (cpu::kVectorBytes == 64 ? 1024 : 128) << 10;

int64_t weight_bytes(const Convolution& p) {
  return p.input.size[1] * p.output.size[1] * size_of(accumulator_of(p.output.dtype));
}

View<5> without_data(View<5> view) {
  view.data = nullptr;
  return view;
}

// Gives an absent view the sizes of `like`, as TiledFeatures needs.
View<5> or_empty(const View<5>& view, const View<5>& like) {
  return view.data ? view : without_data(like);
}

// The tiles of whatever is computed from the output's gradient alone.
Tiling output_tiling(const Convolution& p, const Fusion& fusion) {
  return {p, {p.output, fusion.residual, fusion.relu_output}};
}

Tiling full_tiling(const Convolution& p, const Fusion& fusion) {
  return {p, {p.input, p.output, fusion.residual, fusion.relu_output}};
}

// With this few channels on both sides, and enough pixels to repay the transposes, the general
// kernels win by putting pixels in the lanes.
bool has_few_channels(const Convolution& p) {
  const int64_t lanes = cpu::lanes_of(accumulator_of(p.output.dtype));
  return 2 * greater(p.input.size[1], p.output.size[1]) < lanes &&
         p.output.size[0] * p.pixels() >= 4096;
}

// A planar `source` would need a transpose here, which the general kernels do without. But they
// would have to transpose the ReLU's output to mask it.
bool suits(const Convolution& p, const Fusion& fusion, const View<5>& source) {
  const bool is_planar = source.size[1] > 1 && source.stride[1] > 1;
  const bool has_adjacent_channels = is_channels_last(p.input) || is_channels_last(p.output);
  return (fusion.relu_output.data || (has_adjacent_channels && !is_planar)) && applies(p, fusion) &&
         !full_tiling(p, fusion).is_fragmented();
}

// The weight gradient's vectors run along whichever side's channels fill more of their lanes: the
// inputs of a head, and the outputs of a stem.
bool vectors_run_along_outputs(const Convolution& p) {
  const int64_t lanes = cpu::lanes_of(accumulator_of(p.output.dtype));
  return filled(p.output.size[1], lanes) > filled(p.input.size[1], lanes);
}

// Whether the weight gradient can load its vectors from `features` in place. It reads them
// again for each block of its `rows`, so with many rows a copy that is free of cache
// conflicts pays for itself.
bool loads_vectors_in_place(const View<5>& features, int64_t rows) {
  const int64_t lanes = cpu::lanes_of(accumulator_of(features.dtype));
  const bool is_reread = rows >= 16 * lanes;
  return features.size[1] % lanes == 0 &&
         !(is_reread && has_cache_conflicts(blocked_features(features, 1, 1)));
}

// One pass over the tiles, which writes the gradients that have data.
class Backward {
 public:
  Backward(const Convolution& p, const Fusion& fusion, const Gradients& gradients)
      : gradients_(gradients),
        prologue_(fusion.prologue),
        lanes_(cpu::lanes_of(accumulator_of(p.output.dtype))),
        pixels_(p.output.size[0] * p.pixels()),
        along_outputs_(gradients.weight.data && vectors_run_along_outputs(p)),
        input_(gradients.weight.data ? p.input : without_data(p.input)),
        tiling_(p, {input_, p.output, fusion.relu_output, gradients.input, gradients.residual}),
        workers_(tiling_.workers()),
        x_(input_, tiling_, workers_,
           !prologue_ && (along_outputs_ || loads_vectors_in_place(p.input, p.output.size[1]))),
        y_(or_empty(fusion.relu_output, p.output), tiling_, 0),
        dx_(or_empty(gradients.input, p.input), tiling_, workers_),
        // The ReLU's mask is applied to a copy.
        dy_(p.output, tiling_, workers_,
            !fusion.relu_output.data &&
                (!along_outputs_ || loads_vectors_in_place(p.output, p.input.size[1]))),
        grad_residual_(or_empty(gradients.residual, p.output), tiling_, 0),
        bias_sums_(workers_, gradients.bias.data ? dy_.channels() : 0) {
    if (gradients.input.data) weights_.emplace(p, fusion.scale, true, tiling_, dy_, dx_);
  }

  void run() const {
    if (gradients_.weight.data) {
      run_with_weight_gradient();
    } else {
      cpu::parallel_for(workers_, tiling_.count(), [&](int64_t worker, int64_t tile) {
        cpu::Prefetcher prefetcher = prefetcher_after(tile);
        process_tile(worker, tile, prefetcher);
      });
    }
    if (gradients_.bias.data) write_bias();
  }

 private:
  // In the weight gradient's product, one side's channels are the rows and the other's the vectors.
  const TiledFeatures& row_side() const { return along_outputs_ ? x_ : dy_; }
  const TiledFeatures& vector_side() const { return along_outputs_ ? dy_ : x_; }
  int64_t vectors() const { return ceil_div(vector_side().channels(), lanes_); }

  // The vector multiplications that a tile takes.
  double work() const {
    const double for_weight = double(tiling_.pixels()) * row_side().channels() * vectors();
    return (gradients_.weight.data ? for_weight : 0) + (weights_ ? weights_->work() : 0);
  }

  cpu::Prefetcher prefetcher_after(int64_t tile) const {
    const bool bypasses_cache = weights_ && weights_->is_non_temporal();
    return {{x_.next_region(tile), y_.next_region(tile),
             bypasses_cache ? cpu::Prefetcher::Region{} : dx_.next_region(tile),
             dy_.next_region(tile), grad_residual_.next_region(tile)},
            work()};
  }

  // Does a tile's part of every gradient but the weight's, and returns its masked output gradient.
  Blocked process_tile(int64_t worker, int64_t tile, cpu::Prefetcher& prefetcher) const {
    const Blocked dy = dy_.read(worker, tile), y = y_[tile];
    if (y.data) apply_relu_backward(y, dy, 1);
    if (gradients_.residual.data) unpack(dy, grad_residual_[tile], 1);
    if (gradients_.bias.data) {
      dispatch_accumulator(dy.dtype, [&]<class T>(T) {
        bias_sums_.add(worker, 0, dy_.channels(), dy.at<T>(), dy.size[kWidth], dy_.row_stride());
      });
    }
    if (weights_) {
      weights_->multiply(dy, dx_.open(worker, tile), nullptr, false, prefetcher);
      dx_.commit(worker, tile);
    }
    return dy;
  }

  // The product's terms are the pixels, which the workers split among them.
  void run_with_weight_gradient() const {
    const Blocked matrix = as_matrix(gradients_.weight);
    const Blocked result = along_outputs_ ? transpose(matrix) : matrix;
    const int64_t run = cpu::longest_run(pixels_);
    const int64_t period = greater(std::sqrt(pixels_) / ceil_div(tiling_.pixels(), run), 8);
    const SplitKSums sums(1, tiling_.count(), period, workers_,
                          [&](int64_t copies) { return matrix_buffer(result, copies); });
    const auto rows =
        linear_table<cpu::Row>(row_side().channels(), 1, sums.layout().stride[kWidth]);
    const auto terms = linear_table<cpu::Term>(tiling_.pixels(), row_side().row_stride(),
                                               vector_side().row_stride());

    const auto add_tile = [&](int64_t worker, int64_t tile, const Blocked& sum, bool accumulate) {
      cpu::Prefetcher prefetcher = prefetcher_after(tile);
      const Blocked dy = process_tile(worker, tile, prefetcher);
      const Blocked x = x_.read(worker, tile, prologue_);
      cpu::multiply(cpu::Product{.dtype = dy.dtype,
                                 .a = (along_outputs_ ? x : dy).data,
                                 .b = (along_outputs_ ? dy : x).data,
                                 .c = sum.data,
                                 .rows = rows,
                                 .terms = std::span(terms).first(dy.size[kWidth]),
                                 .vectors = vectors(),
                                 .run = run,
                                 .accumulate = accumulate},
                    prefetcher);
    };
    sums.run(add_tile, [&](int64_t, const Blocked& sum) { unpack(sum, result, 1); });
  }

  void write_bias() const {
    dispatch_accumulator(gradients_.bias.dtype, [&]<class T>(T) {
      for (int64_t k = 0; k < dy_.channels(); ++k) *gradients_.bias.at<T>(k) = bias_sums_.total(k);
    });
  }

  const Gradients& gradients_;
  const Prologue* prologue_;
  int64_t lanes_, pixels_;
  bool along_outputs_;
  View<5> input_;  // It has data only if the weight gradient reads it.
  Tiling tiling_;
  int64_t workers_;
  TiledFeatures x_, y_, dx_, dy_, grad_residual_;
  std::optional<PackedMatrix> weights_;
  cpu::ColumnSums bias_sums_;
};

}  // namespace

bool applies(const Convolution& p, const Fusion& fusion) {
  if (!is_pointwise(p) || weight_bytes(p) > kMaxWeightBytes || has_few_channels(p)) return false;
  const Tiling tiling = output_tiling(p, fusion);
  return !tiling.is_fragmented() && !tiling.leaves_workers_idle();
}

bool suits_output(const Convolution& p, const Fusion& fusion) { return suits(p, fusion, p.input); }
bool suits_input(const Convolution& p, const Fusion& fusion) { return suits(p, fusion, p.output); }

// Each worker sums the whole gradient, where the general kernels would give it a piece.
bool suits_weight(const Convolution& p, const Fusion& fusion) {
  return suits(p, fusion, p.input) &&
         weight_bytes(p) <= scratch_per_worker(p, output_tiling(p, fusion).workers()) / 2;
}

bool input_shares_tiles(const Convolution& p, const Fusion& fusion) {
  return full_tiling(p, fusion) == output_tiling(p, fusion);
}

void write_output(const Convolution& p, const Fusion& fusion) {
  const Tiling tiling = full_tiling(p, fusion);
  const int64_t workers = tiling.workers();
  const TiledFeatures x(p.input, tiling, workers, !fusion.prologue), y(p.output, tiling, workers);
  const TiledFeatures residuals(or_empty(fusion.residual, p.output), tiling, 0);
  const PackedMatrix weights(p, fusion.scale, false, tiling, x, y);

  cpu::parallel_for(workers, tiling.count(), [&](int64_t worker, int64_t tile) {
    const Blocked sums = y.open(worker, tile);
    Blocked residual = residuals[tile];
    // The epilogue finds a residual at the offset of its sum, so any other layout is copied there.
    if (residual.data && !is_laid_out_like(residual, sums)) {
      pack(residual, sums, 1);
      residual = sums;
    }
    const auto next_y = weights.is_non_temporal() ? cpu::Prefetcher::Region{} : y.next_region(tile);
    cpu::Prefetcher prefetcher({x.next_region(tile), next_y, residuals.next_region(tile)},
                               weights.work());
    weights.multiply(x.read(worker, tile, fusion.prologue), sums, residual.data, fusion.relu,
                     prefetcher);
    y.commit(worker, tile);
  });
}

void write_gradients(const Convolution& p, const Fusion& fusion, const Gradients& gradients) {
  Backward(p, fusion, gradients).run();
}

}  // namespace gradops::conv::pointwise
