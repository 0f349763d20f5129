// The general kernel of the weight gradient, and of its norms.
//
// The gradient is cut into pieces that fit the cache, and each piece is a sum over all the
// boxes of its set. For one box, the product's rows are taps, its terms are pixels, and its
// vectors run along the output's channels or groups. split_k.h divides the boxes of all the
// pieces among the workers.

#include <gradops/cpu/column_sums.h>
#include <gradops/cpu/gemm.h>

#include <algorithm>
#include <atomic>

#include "general.h"
#include "norms.h"
#include "split_k.h"
#include "tables.h"
#include "winograd.h"

namespace gradops::conv {
namespace {

// A run's panel of the gradient is read again for each block of taps, so it should stay near.
constexpr int64_t kRunBytes = 64 << 10;

// A piece is part of one set's gradient: some of the output and input channels of a chunk of
// groups. All have as many inputs, so the last may start with `overlap` that belong to the one
// before.
struct Piece {
  int64_t set, chunk, first_channel, channels, first_input, overlap;
};

// One box of a piece, ready to be multiplied. It is a single block, unless the plan joins blocks.
struct Operands {
  int64_t worker;
  Box box;
  Blocked patch, gradient, sums;
  bool accumulate;
  bool has_same_patch;  // As the worker's last box.
};

class WeightGradient {
 public:
  WeightGradient(const Convolution& p, const Fusion& fusion, Algorithm algorithm)
      : p_(p),
        grad_bias_(fusion.grad_bias),
        plan_(p, Result::kWeight, {.relu_output = fusion.relu_output, .prologue = fusion.prologue},
              algorithm),
        grid_{p.sets, plan_.chunks(), ceil_div(p.group_inputs(), plan_.source_channels),
              ceil_div(p.group_outputs(), plan_.target_channels)},
        boxes_(plan_.boxes(pieces())),
        run_(lesser(cpu::longest_run(terms()), kRunBytes / panel_bytes())),
        patch_(plan_, boxes_.extent()),
        tiles_(plan_.target_buffer(boxes_.extent())),
        sums_(pieces(), boxes_.count(), boxes_per_subtotal(), plan_.workers,
              [this](int64_t copies) { return make_sums(copies); }),
        bias_sums_(plan_.workers, grad_bias_.data ? plan_.source.size[kBlock] * block_lanes() : 0) {
  }

  int64_t pieces() const { return volume(grid_); }
  int64_t groups_in(const Piece& piece) const { return plan_.groups_in(piece.chunk); }

  Blocked weights_of(const Piece& piece) const {
    const int64_t outputs = p_.output.size[1];
    const Blocked weights = blocked_weights(p_.weight.slice(0, piece.set * outputs, outputs),
                                            p_.groups, plan_.source.size[kGroup]);
    return plan_.chunk_of(weights, piece.chunk)
        .slice(kChannel, piece.first_channel, piece.channels)
        .slice(kSourceChannel, piece.first_input + piece.overlap,
               plan_.source_channels - piece.overlap);
  }

  // Calls consume(index, piece, sums) for each piece, on the workers. Returns false if the plan is
  // for Winograd, and these values need direct products.
  template <class F>
  [[nodiscard]] bool for_each_piece(F&& consume) const {
    std::atomic<bool> is_finite = true;
    const auto consume_piece = [&](int64_t index, const Blocked& sums) {
      const Piece piece = this->piece(index);
      const Blocked own =
          sums.slice(kChannel, 0, piece.channels)
              .slice(kSourceChannel, piece.overlap, plan_.source_channels - piece.overlap);
      if (const auto taps = plan_.winograd ? Winograd::inverse_transform_weights(own) : own) {
        consume(index, piece, *taps);
      } else {
        is_finite = false;
      }
    };

    if (plan_.winograd) {
      const Winograd winograd(plan_, patch_, sums_.layout());
      sum_boxes(consume_piece, [&](const Operands& o, cpu::Prefetcher& prefetcher) {
        if (!o.has_same_patch) winograd.transform_source(o.worker, o.patch, o.box.extent);
        winograd.write_weights(o.worker, o.gradient, o.sums, o.accumulate, run_, prefetcher);
      });
    } else if (plan_.slides) {
      sum_by_tables<cpu::Line, cpu::Line>(consume_piece);
    } else {
      sum_by_tables<cpu::Row, cpu::Term>(consume_piece);
    }
    if (grad_bias_.data) write_bias();
    return is_finite;
  }

 private:
  double terms() const { return double(p_.set_size()) * p_.pixels(); }
  int64_t panel_bytes() const { return plan_.vectors(plan_.panel_channels()) * cpu::kVectorBytes; }

  // A subtotal takes about sqrt(terms) runs, as the accuracy bound of cpu::longest_run assumes.
  int64_t boxes_per_subtotal() const {
    return greater(std::sqrt(terms()) / ceil_div(volume(boxes_.extent()), run_), 8);
  }

  Buffer make_sums(int64_t copies) const {
    Blocked shape = blocked_weights(p_.weight, p_.groups, plan_.source.size[kGroup]);
    shape.size[kBlock] = plan_.chunk_blocks;
    shape.size[kChannel] = plan_.target_channels;
    shape.size[kSourceChannel] = plan_.source_channels;
    if (plan_.winograd) shape.size[kHeight] = shape.size[kWidth] = Winograd::kSide;
    // The sums are in the weight's order except for the output channels, so writing them takes a
    // single transpose. But if many boxes add to Winograd's points, each should be contiguous.
    if (is_channels_last(p_.weight) || (plan_.winograd && boxes_.count() > 4)) {
      return {shape, {kGroup, kChannel, kSourceChannel, kWidth, kHeight, kDepth, kBlock}, copies};
    }
    return {shape, {kGroup, kChannel, kWidth, kHeight, kDepth, kSourceChannel, kBlock}, copies};
  }

  Piece piece(int64_t index) const {
    const Index at = index_at(index, grid_);
    const int64_t input = at[2] * plan_.source_channels, output = at[3] * plan_.target_channels;
    const int64_t overlap = greater(input + plan_.source_channels - p_.group_inputs(), 0);
    return {.set = at[0],
            .chunk = at[1],
            .first_channel = output,
            .channels = lesser(plan_.target_channels, p_.group_outputs() - output),
            .first_input = input - overlap,
            .overlap = overlap};
  }

  Blocked part_of(const Blocked& features, const Piece& piece) const {
    return plan_.chunk_of(features, piece.chunk)
        .slice(kBatch, piece.set * p_.set_size(), p_.set_size());
  }
  Blocked input_of(const Piece& piece) const {
    return part_of(plan_.source, piece).slice(kChannel, piece.first_input, plan_.source_channels);
  }
  Blocked outputs_of(const Blocked& all, const Piece& piece, const Box& box) const {
    return slice_axes(part_of(all, piece), box.first, box.extent)
        .slice(kChannel, piece.first_channel, piece.channels);
  }
  // What a box reads, and what the box before it writes, if that is all of its piece.
  Footprint footprint(const Piece& piece, const Box& box, const Piece& before) const {
    return {patch_.reach(input_of(piece), box), outputs_of(plan_.target, piece, box),
            outputs_of(plan_.relu_output, piece, box),
            boxes_.count() == 1 ? weights_of(before) : Blocked{}};
  }

  // The bias's sums are laid out like one pixel of the packed gradient.
  int64_t block_lanes() const { return plan_.source.size[kGroup] * p_.group_outputs(); }

  void add_to_bias(int64_t worker, const Piece& piece, const Blocked& gradient) const {
    const int64_t width = gradient.size[kGroup], first_block = piece.chunk * plan_.chunk_blocks;
    const Index extent = extent_of(gradient);
    dispatch_accumulator(gradient.dtype, [&]<class T>(T) {
      for_each_index(
          {gradient.size[kBlock], extent[0], extent[1], extent[2]}, [&](const Index& at) {
            bias_sums_.add(worker,
                           (first_block + at[0]) * block_lanes() + piece.first_channel * width,
                           piece.channels * width, gradient.at<T>(at[0], 0, 0, at[1], at[2], at[3]),
                           extent[3], gradient.stride[kWidth]);
          });
    });
  }

  void write_bias() const {
    const int64_t width = plan_.source.size[kGroup], outputs = p_.group_outputs();
    dispatch_accumulator(grad_bias_.dtype, [&]<class T>(T) {
      for (int64_t k = 0; k < grad_bias_.size[0]; ++k) {
        const int64_t group = k / outputs, lane = k % outputs * width + group % width;
        *grad_bias_.at<T>(k) = bias_sums_.total(group / width * block_lanes() + lane);
      }
    });
  }

  template <class Row, class Term, class F>
  void sum_by_tables(F&& consume) const {
    std::vector<Row> taps;
    for_each_tap<Row>(patch_, sums_.layout(), [&](const Index&, Row row) { taps.push_back(row); });
    PixelTable<Term> pixels(patch_,
                            axis_strides(plan_.target_in_place ? plan_.target : tiles_.layout()),
                            plan_.workers);
    sum_boxes(consume, [&](const Operands& o, cpu::Prefetcher& prefetcher) {
      const auto job = product(o, taps, pixels.of(o.worker, o.box.extent));
      if constexpr (std::is_same_v<Row, cpu::Line>) {
        if (plan_.joins_blocks) {
          cpu::multiply_to_taps(job, plan_.blocks(o.patch, o.gradient, o.sums), prefetcher);
          return;
        }
      }
      cpu::multiply(job, prefetcher);
    });
  }

  cpu::Product product(const Operands& o, std::span<const cpu::Row> taps,
                       std::span<const cpu::Term> pixels) const {
    return {.dtype = plan_.dtype,
            .a = o.patch.data,
            .b = o.gradient.data,
            .c = o.sums.data,
            .rows = taps,
            .terms = pixels,
            .vectors = plan_.vectors(o.gradient.size[kChannel]),
            .run = run_,
            .elements = plan_.elements(),
            .accumulate = o.accumulate};
  }

  cpu::SlidingProduct product(const Operands& o, std::span<const cpu::Line> taps,
                              std::span<const cpu::Line> pixels) const {
    const auto [origin, size] = patch_.bounds(o.box);
    return {.dtype = plan_.dtype,
            .a = o.patch.data,
            .b = o.gradient.data,
            .c = o.sums.data,
            .rows = taps,
            .terms = pixels,
            .a_step = patch_.line_stride(),
            .b_step = plan_.stencil[3].step_spacing() * o.gradient.stride[kWidth],
            .c_step = plan_.stencil[3].tap_spacing() * o.sums.stride[kWidth],
            .run = run_,
            .origin = origin,
            .size = size,
            .accumulate = o.accumulate};
  }

  template <class F, class M>
  void sum_boxes(F&& consume, M&& multiply) const {
    const int64_t boxes = boxes_.count();
    const PrefetchPlan prefetch_plan(plan_, pieces() * boxes,
                                     footprint(piece(0), boxes_[0], piece(0)));
    const auto prefetcher_for = [&](int64_t count) {
      if (count == pieces() * boxes) return cpu::Prefetcher();
      return prefetch_plan(
          footprint(piece(count / boxes), boxes_[count % boxes], piece((count - 1) / boxes)));
    };

    // Successive pieces differ only in their outputs. If each is one box, they share its patch.
    std::vector<Blocked> patches(plan_.workers);
    const auto add_box = [&](int64_t worker, int64_t count, const Blocked& sums, bool accumulate) {
      cpu::Prefetcher prefetcher = prefetcher_for(count + 1);
      const Piece piece = this->piece(count / boxes);
      const Box box = boxes_[count % boxes];
      Blocked& patch = patches[worker];
      const bool is_same = boxes == 1 && piece.first_channel > 0 && patch.data;
      if (!is_same) patch = patch_.load(worker, input_of(piece), {}, groups_in(piece), box);
      const Operands all{worker, box,        patch,  load_gradient(worker, piece, box),
                         sums,   accumulate, is_same};
      if (plan_.joins_blocks) {
        multiply(all, prefetcher);
        return;
      }
      for (int64_t block = 0; block < all.gradient.size[kBlock]; ++block) {
        multiply({worker, all.box, all.patch.slice(kBlock, block, 1),
                  all.gradient.slice(kBlock, block, 1), sums.slice(kBlock, block, 1), accumulate,
                  is_same},
                 prefetcher);
      }
    };
    sums_.run(add_box, consume);
  }

  Blocked load_gradient(int64_t worker, const Piece& piece, const Box& box) const {
    Blocked gradient = outputs_of(plan_.target, piece, box);
    if (!plan_.target_in_place) {
      Blocked tile = tiles_[worker];
      if (plan_.whole_tiles(box.extent) != box.extent) clear(tile);
      pack(gradient, tile, groups_in(piece));
      if (plan_.relu_output.data) {
        apply_relu_backward(outputs_of(plan_.relu_output, piece, box), tile, groups_in(piece));
      }
      gradient.data = tile.data;
      gradient.dtype = tile.dtype;
      std::ranges::copy(tile.stride, gradient.stride);
    }
    if (grad_bias_.data && piece.first_input == 0) add_to_bias(worker, piece, gradient);
    return gradient;
  }

  const Convolution& p_;
  View<1> grad_bias_;
  Plan plan_;
  Index grid_;  // Of the pieces.
  Boxes boxes_;
  int64_t run_;
  Patch patch_;
  Buffer tiles_;
  SplitKSums sums_;
  cpu::ColumnSums bias_sums_;
};

}  // namespace

void general::write_weight(const Convolution& p, const Fusion& fusion) {
  for (const Algorithm algorithm : {Algorithm::kWinograd, Algorithm::kDirect}) {
    const WeightGradient gradient(p, fusion, algorithm);
    const auto write = [&](int64_t, const Piece& piece, const Blocked& sums) {
      unpack(sums, gradient.weights_of(piece), gradient.groups_in(piece));
    };
    if (gradient.for_each_piece(write)) return;
  }
}

void general::write_weight_norms(const Convolution& p, const View<1>& norms) {
  for (const Algorithm algorithm : {Algorithm::kWinograd, Algorithm::kDirect}) {
    const WeightGradient gradient(p, {}, algorithm);
    std::vector<double> squares(gradient.pieces());
    const auto square = [&](int64_t index, const Piece& piece, const Blocked& sums) {
      squares[index] = sum_of_squares(sums, gradient.groups_in(piece));
    };
    if (gradient.for_each_piece(square)) {
      write_norms(squares, norms);
      return;
    }
  }
}

}  // namespace gradops::conv
