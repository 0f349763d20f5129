// The three passes of a norm (norm.h) that apply its activation, or the activation's derivative.
#include <gradops/cpu/activation.h>

#include "pixel_tiles.h"

namespace gradops::nhwc_conv {
namespace {

// The slope goes as the inverse square of the deviation, which may underflow. So it is kept without
// one of those factors.
template <class Acc>
struct CoefficientRows : Coefficients<Acc*> {
  Acc* inverse_deviation;
};

// Each worker's coefficients for the set that it is working on, as one row of channels for each.
template <class Acc>
class CoefficientTable {
 public:
  CoefficientTable(const Norm& norm, const Tiling& tiling)
      : norm_(norm),
        channels_(tiling.channels),
        stride_(round_up(channels_, cpu::kLanes<cpu::Vec<Acc>>)),
        scratch_(tiling.workers, 6 * stride_) {}

  CoefficientRows<Acc> fill(const Task& task, const double* sums = nullptr) const {
    Acc* const row = scratch_[task.worker];
    const auto at = [&](int index) { return row + index * stride_; };
    const CoefficientRows<Acc> rows{{at(0), at(1), at(2), at(3), at(4)}, at(5)};
    for (int64_t group = 0, k = 0; group < norm_.grouping.groups; ++group) {
      const GroupStatistics statistics = norm_.statistics<Acc>(task.set, group, sums);
      for (const int64_t end = k + norm_.grouping.channels; k < end; ++k) {
        const Coefficients<Acc> own = norm_.coefficients<Acc>(statistics, k);
        rows.centre[k] = own.centre;
        rows.scale[k] = own.scale;
        rows.shift[k] = own.shift;
        rows.slope[k] = -statistics.inverse_deviation * statistics.mean_product;
        rows.inverse_deviation[k] = statistics.inverse_deviation;
        rows.offset[k] = own.offset;
      }
    }
    for (int index = 0; index < 6; ++index) {
      const int64_t width = norm_.grouping.width();
      for (int64_t k = width; k < channels_; k += width)
        std::copy_n(at(index), width, at(index) + k);
    }
    return rows;
  }

 private:
  const Norm& norm_;
  int64_t channels_, stride_;
  cpu::Scratch<Acc> scratch_;
};

// One tile of the forward pass, up to the activation.
template <class T>
struct Forward {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;

  Coefficients<Acc*> table;
  Rows<T> x, residual;

  struct Values {
    V centred, z;
  };

  GRADOPS_INLINE Values at(cpu::Prefix<V> lanes, int64_t pixel, int64_t k) const {
    const V centred = x.load(lanes, pixel, k) - lanes.load(table.centre + k);
    const V z = centred * lanes.load(table.scale + k) + lanes.load(table.shift + k);
    return {centred, residual ? z + residual.load(lanes, pixel, k) : z};
  }
};

// What the three passes share.
template <class T>
struct Pass {
  // Every result is contiguous, so only the inputs can keep pixels from being folded.
  explicit Pass(const Norm& norm, const View<4>& grad_output = {})
      : tiling(norm.x, norm.grouping,
               pixels_to_fold(norm.grouping, {norm.x, norm.residual, grad_output})),
        table(norm, tiling),
        x(norm.x, tiling),
        residual(norm.residual, tiling) {}

  Tiling tiling;
  CoefficientTable<Accumulator<T>> table;
  Features<T> x, residual;
};

template <class T, class Activate>
void normalize_as(const NormalizeParams& p, const Activate activate) {
  using Acc = Accumulator<T>;
  const Pass<T> pass(p.norm);
  const Features<T> outputs(p.y, pass.tiling);
  pass.tiling.for_each_task([&](const Task& task) {
    const Coefficients<Acc*> table = pass.table.fill(task);
    pass.tiling.for_each_tile(task, [&](const PixelTile& tile) {
      const Forward<T> forward{table, pass.x.read(tile), pass.residual.read(tile)};
      const Rows<T> y = outputs.open(tile);
      const auto write = [=](auto, int64_t pixel, int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
        y.store(lanes, pixel, k, activate(forward.at(lanes, pixel, k).z));
      };
      for_each_strip<cpu::Vec<Acc>, 1>(tile.pixels, pass.tiling.channels, write);
      outputs.commit(tile);
    });
  });
}

// Adds up the sums of each set's tasks, which are (tasks, 2, folded channels).
template <class Acc>
void merge_sums(const GradientSumsParams& p, const Tiling& tiling, const double* partial) {
  const Grouping& grouping = p.norm.grouping;
  const int64_t width = grouping.width(), workers = cpu::workers_for(4. * tiling.tasks() * width);
  cpu::parallel_for(workers, grouping.sets * grouping.groups, [&](int64_t, int64_t index) {
    const int64_t set = index / grouping.groups, group = index % grouping.groups;
    const GroupStatistics statistics = p.norm.statistics<Acc>(set, group, nullptr);
    for (int64_t k = group * grouping.channels; k < (group + 1) * grouping.channels; ++k) {
      double gradient = 0, product = 0;
      for (int64_t task = set * tiling.splits; task < (set + 1) * tiling.splits; ++task) {
        for (int64_t column = k; column < tiling.channels; column += width) {
          gradient += partial[2 * task * tiling.channels + column];
          product += partial[(2 * task + 1) * tiling.channels + column];
        }
      }
      p.sums[set * width + k] = gradient;
      p.sums[(grouping.sets + set) * width + k] =
          normalised_product<Acc>(statistics, gradient, product);
    }
  });
}

template <class T, class Activate>
void gradient_sums_as(const GradientSumsParams& p, const Activate activate) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  const Pass<T> pass(p.norm, p.grad_output);
  const Tiling& tiling = pass.tiling;
  const Features<T> gradients(p.grad_output, tiling), outputs(p.grad_residual, tiling);
  const int64_t channels = pass.tiling.channels, padded = round_up(channels, cpu::kLanes<V>);
  const cpu::Scratch<Acc> runs(tiling.workers, 2 * padded);
  const cpu::Scratch<double> totals(tiling.workers, 2 * padded);
  const cpu::Scratch<double> partial(1, tiling.tasks() * 2 * channels);

  tiling.for_each_task([&](const Task& task) {
    const Coefficients<Acc*> table = pass.table.fill(task);
    Acc* const run = runs[task.worker];
    double* const total = totals[task.worker];
    std::fill_n(total, 2 * padded, 0.);
    tiling.for_each_tile(task, [&](const PixelTile& tile) {
      const Forward<T> forward{table, pass.x.read(tile), pass.residual.read(tile)};
      const Rows<T> dy = gradients.read(tile), grad_residual = outputs.open(tile);
      const auto add = [=](auto count, int64_t first, auto k, auto lanes) GRADOPS_INLINE_LAMBDA {
        V gradient{}, product{};
        cpu::unroll<count>([&](auto j) GRADOPS_INLINE_LAMBDA {
          const auto [centred, z] = forward.at(lanes, first + j, k);
          const V dz = activate.backward(dy.load(lanes, first + j, k), z);
          gradient += dz;
          product += dz * centred;
          if (grad_residual) grad_residual.store(lanes, first + j, k, dz);
        });
        cpu::store(run + k, cpu::load<V>(run + k) + gradient);
        cpu::store(run + padded + k, cpu::load<V>(run + padded + k) + product);
      };
      std::fill_n(run, 2 * padded, Acc{});
      for_each_strip<V, 2>(tile.pixels, channels, add);
      for (int64_t k = 0; k < 2 * padded; ++k) total[k] += run[k];
      outputs.commit(tile);
    });
    std::copy_n(total, channels, partial[0] + 2 * task.index * channels);
    std::copy_n(total + padded, channels, partial[0] + (2 * task.index + 1) * channels);
  });
  merge_sums<Acc>(p, tiling, partial[0]);
}

template <class T, class Activate>
void input_gradient_as(const InputGradientParams& p, const Activate activate) {
  using Acc = Accumulator<T>;
  using V = cpu::Vec<Acc>;
  const Pass<T> pass(p.norm, p.grad_output);
  const Features<T> gradients(p.grad_output, pass.tiling), outputs(p.grad_x, pass.tiling);
  const bool has_own_statistics = p.sums;
  pass.tiling.for_each_task([&](const Task& task) {
    const CoefficientRows<Acc> table = pass.table.fill(task, p.sums);
    pass.tiling.for_each_tile(task, [&](const PixelTile& tile) {
      const Forward<T> forward{table, pass.x.read(tile), pass.residual.read(tile)};
      const Rows<T> dy = gradients.read(tile), dx = outputs.open(tile);
      const auto write = [=](auto, int64_t pixel, int64_t k, auto lanes) GRADOPS_INLINE_LAMBDA {
        const auto [centred, z] = forward.at(lanes, pixel, k);
        V sum = lanes.load(table.scale + k) * activate.backward(dy.load(lanes, pixel, k), z);
        // With fixed statistics, an infinite x must not reach its gradient.
        if (has_own_statistics) {
          const V normalised = centred * lanes.load(table.inverse_deviation + k);
          sum += lanes.load(table.slope + k) * normalised + lanes.load(table.offset + k);
        }
        dx.store(lanes, pixel, k, sum);
      };
      for_each_strip<V, 1>(tile.pixels, pass.tiling.channels, write);
      outputs.commit(tile);
    });
  });
}

// Calls f(T{}, the activation). `first` and `second` are the pass's other features.
template <class F>
void dispatch_norm(const Norm& norm, const View<4>& first, const View<4>& second, F&& f) {
  dispatch_activation(norm.activation, [&](auto kind) {
    dispatch_features({norm.x, norm.residual, first, second}, [&]<class T>(T) {
      using Acc = Accumulator<T>;
      f(T{}, Activate<kind, cpu::VectorMath<Acc>>{Acc(norm.negative_slope)});
    });
  });
}

}  // namespace

void normalize(const NormalizeParams& p, Stream) {
  dispatch_norm(p.norm, p.y, {}, [&]<class T>(T, auto activate) { normalize_as<T>(p, activate); });
}

void gradient_sums(const GradientSumsParams& p, Stream) {
  dispatch_norm(p.norm, p.grad_output, p.grad_residual,
                [&]<class T>(T, auto activate) { gradient_sums_as<T>(p, activate); });
}

void input_gradient(const InputGradientParams& p, Stream) {
  dispatch_norm(p.norm, p.grad_output, p.grad_x,
                [&]<class T>(T, auto activate) { input_gradient_as<T>(p, activate); });
}

}  // namespace gradops::nhwc_conv
