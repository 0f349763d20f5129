// The weight gradient. The rows of the product are taps, and its terms are pixels.
#include <gradops/conv/engine.h>
#include <gradops/conv/norms.h>
#include <gradops/conv/planes.h>
#include <gradops/conv/tables.h>
#include <gradops/cpu/gemm.h>

#include <numeric>

namespace gradops::conv {
namespace {

// A piece's sums stay in the L2 cache while boxes pass, unless one panel of them is larger.
constexpr int64_t kSumBytes = 320 << 10;

// A run's panel of the gradient is read again for each block of taps, so it should stay near.
constexpr int64_t kRunBytes = 64 << 10;

// Part of one set's gradient: some of the output channels of a chunk of groups.
struct Piece {
  int64_t set, chunk, first_channel, channels;
};

void add(const Blocked& from, const Blocked& to, int64_t count) {
  dispatch(to.dtype, [&]<class T>(T) {
    using Acc = Accumulator<T>;
    const Acc* const terms = from.at<Acc>();
    Acc* const sums = to.at<Acc>();
    for (int64_t k = 0; k < count; ++k) sums[k] += terms[k];
  });
}

class WeightGradient {
 public:
  explicit WeightGradient(const Convolution& p)
      : p_(p),
        plan_(make_stencil(p, p.set_size(), false), p.input, p.output, p.groups, true),
        piece_channels_(choose_piece_channels()),
        boxes_(plan_.boxes(piece_channels_, pieces())),
        // With too few pieces for the workers, each piece's boxes are shared out too.
        shares_(shares_evenly(pieces(), plan_.workers)
                    ? 1
                    : lesser(plan_.workers / std::gcd(pieces(), plan_.workers), boxes_.count())),
        run_(lesser(cpu::longest_run(terms()), kRunBytes / panel_bytes())),
        patch_(plan_, boxes_.extent()),
        tiles_(plan_.target_buffer(boxes_.extent(), piece_channels_)),
        sums_(make_sums(shares_ > 1 ? pieces() * shares_ : plan_.workers)),
        subtotals_(make_sums(boxes_per_subtotal() < boxes_.count() ? plan_.workers : 0)) {}

  const Plan& plan() const { return plan_; }
  int64_t pieces() const { return p_.sets * plan_.chunks() * channel_parts(); }

  // Calls finish(index, piece, sums) for each piece, on the workers.
  template <class F>
  void for_each_piece(F&& finish) const {
    plan_.slides ? sum_shares<cpu::Line, cpu::Line>(finish)
                        : sum_shares<cpu::Row, cpu::Term>(finish);
    if (shares_ == 1) return;
    const int64_t workers = cpu::workers_for(pieces() * sums_.elements());
    cpu::parallel_for(workers, pieces(), [&](int64_t, int64_t index) {
      const Blocked sums = sums_[index * shares_];
      for (int64_t share = 1; share < shares_; ++share) {
        add(sums_[index * shares_ + share], sums, sums_.elements());
      }
      finish(index, piece(index), sums);
    });
  }

 private:
  double terms() const { return double(p_.set_size()) * p_.pixels(); }
  int64_t channel_parts() const { return ceil_div(p_.group_outputs(), piece_channels_); }
  int64_t panel_bytes() const {
    return cpu::panel_vectors(plan_.vectors(piece_channels_)) * cpu::kVectorBytes;
  }

  int64_t choose_piece_channels() const {
    const int64_t vectors = plan_.vectors(p_.group_outputs()), panel = cpu::panel_vectors(vectors);
    const int64_t bytes = plan_.chunk_blocks * p_.group_inputs() * p_.taps() * cpu::kVectorBytes;
    const int64_t panels = even_part(ceil_div(vectors, panel), greater(kSumBytes / bytes / panel, 1));
    return lesser(panels * panel, vectors) * plan_.vector_channels();
  }

  // See cpu::longest_run.
  int64_t boxes_per_subtotal() const {
    return greater(std::sqrt(terms()) / ceil_div(volume(boxes_.extent()), run_), 8);
  }

  // Channels are innermost, and the rest is in the weight's order, which makes one transpose of it.
  Buffer make_sums(int64_t copies) const {
    Blocked shape = blocked_weights(p_.weight, p_.groups, plan_.source.size[kGroup]);
    shape.size[kBlock] = plan_.chunk_blocks;
    shape.size[kChannel] = piece_channels_;
    if (is_channels_last(p_.weight)) {
      return {shape, {kGroup, kChannel, kSourceChannel, kWidth, kHeight, kDepth, kBlock}, copies};
    }
    return {shape, {kGroup, kChannel, kWidth, kHeight, kDepth, kSourceChannel, kBlock}, copies};
  }

  Piece piece(int64_t index) const {
    const int64_t first = index % channel_parts() * piece_channels_, rest = index / channel_parts();
    return {rest / plan_.chunks(), rest % plan_.chunks(), first,
            lesser(piece_channels_, p_.group_outputs() - first)};
  }

  template <class Row, class Term, class F>
  void sum_shares(F&& finish) const {
    std::vector<Row> taps;
    for_each_tap<Row>(patch_, sums_.layout(), [&](const Index&, Row row) { taps.push_back(row); });
    PixelTable<Term> pixels(
        patch_, axis_strides(plan_.is_target_in_place() ? plan_.target : tiles_.layout()),
        plan_.workers);
    const int64_t boxes = boxes_.count(), period = boxes_per_subtotal();
    const Forecast forecast(plan_, pieces() * boxes, patch_.reach(input_of(piece(0)), boxes_[0]),
                            gradient_of(piece(0), boxes_[0]));
    // Boxes are counted through all the pieces.
    const auto look_to = [&](int64_t count) {
      if (count == pieces() * boxes) return cpu::Lookahead();
      const Piece next = piece(count / boxes);
      const Box box = boxes_[count % boxes];
      return forecast(patch_.reach(input_of(next), box), gradient_of(next, box));
    };

    cpu::parallel_for(plan_.workers, pieces() * shares_, [&](int64_t worker, int64_t task) {
      const int64_t index = task / shares_, share = task % shares_;
      const int64_t begin = boxes * share / shares_, end = boxes * (share + 1) / shares_;
      const Blocked sums = sums_[shares_ > 1 ? task : worker];
      for (int64_t first = begin; first < end; first += period) {
        const Blocked subtotal = first == begin ? sums : subtotals_[worker];
        for (int64_t k = first; k < lesser(first + period, end); ++k) {
          const Box box = boxes_[k];
          add_box(worker, piece(index), box, std::span<const Row>(taps),
                  pixels.of(worker, box.extent), subtotal, k > first, look_to(index * boxes + k + 1));
        }
        if (first > begin) add(subtotal, sums, sums_.elements());
      }
      if (shares_ == 1) finish(index, piece(index), sums);
    });
  }

  Blocked part_of(const Blocked& features, const Piece& piece) const {
    return plan_.chunk_of(features, piece.chunk)
        .slice(kBatch, piece.set * p_.set_size(), p_.set_size());
  }
  Blocked input_of(const Piece& piece) const { return part_of(plan_.source, piece); }
  Blocked gradient_of(const Piece& piece, const Box& box) const {
    return slice_axes(part_of(plan_.target, piece), box.first, box.extent)
        .slice(kChannel, piece.first_channel, piece.channels);
  }

  template <class Row, class Term>
  void add_box(int64_t worker, const Piece& piece, const Box& box, std::span<const Row> taps,
               std::span<const Term> pixels, const Blocked& sums, bool accumulate,
               cpu::Lookahead ahead) const {
    const int64_t groups = plan_.groups_in(piece.chunk);
    const Blocked patch = patch_.load(worker, input_of(piece), groups, box);
    Blocked gradient = gradient_of(piece, box);
    if (!plan_.is_target_in_place()) {
      pack(gradient, tiles_[worker], groups);
      gradient = tiles_[worker];
    }

    for (int64_t block = 0; block < plan_.blocks_in(piece.chunk); ++block) {
      const auto of_block = [&](const Blocked& view) {
        return address(view, block * view.stride[kBlock]);
      };
      if constexpr (std::is_same_v<Row, cpu::Line>) {
        const auto [origin, size] = patch_.bounds(box);
        cpu::multiply(cpu::Sliding{.dtype = plan_.dtype,
                                   .a = of_block(patch),
                                   .b = of_block(gradient),
                                   .c = of_block(sums),
                                   .rows = taps,
                                   .terms = pixels,
                                   .a_step = patch_.line_stride(),
                                   .b_step = plan_.stencil[3].step_spacing() * gradient.stride[kWidth],
                                   .c_step = plan_.stencil[3].tap_spacing() * sums.stride[kWidth],
                                   .run = run_,
                                   .origin = origin,
                                   .size = size,
                                   .accumulate = accumulate}, ahead);
      } else {
        cpu::multiply(cpu::Product{.dtype = plan_.dtype,
                                   .a = of_block(patch),
                                   .b = of_block(gradient),
                                   .c = of_block(sums),
                                   .rows = taps,
                                   .terms = pixels,
                                   .vectors = plan_.vectors(piece.channels),
                                   .run = run_,
                                   .lanewise = plan_.lanes == Lanes::kGroups,
                                   .accumulate = accumulate}, ahead);
      }
    }
  }

  const Convolution& p_;
  Plan plan_;
  int64_t piece_channels_;
  Boxes boxes_;
  int64_t shares_, run_;
  Patch patch_;
  Buffer tiles_, sums_, subtotals_;
};

// Of `count` rows of `length` elements. In float64, where no float32's square leaves the range.
template <class Acc>
double sum_of_squares(const Acc* rows, int64_t count, int64_t stride, int64_t length) {
  using V = cpu::Vec<double>;
  double total = 0;
  for (int64_t first = 0; first < count; first += 64) {
    const int64_t last = lesser(first + 64, count);
    cpu::for_each_vector<V>(length, [&](int64_t k, auto lanes) {
      V sum{};
      for (int64_t row = first; row < last; ++row) {
        const V x = lanes.load(rows + row * stride + k);
        sum += x * x;
      }
      total += cpu::lane_sum(sum);
    });
  }
  return total;
}

double sum_of_squares(const Blocked& sums, int64_t groups, int64_t channels) {
  const int64_t width = sums.size[kGroup], row = width * sums.size[kChannel];
  const int64_t rows = sums.stride[kBlock] / row;
  double total = 0;
  dispatch(sums.dtype, [&]<class T>(T) {
    for (int64_t block = 0; block * width < groups; ++block) {
      const auto* const first = sums.at<Accumulator<T>>(block);
      const int64_t used = lesser(width, groups - block * width);
      if (used == width) {
        total += sum_of_squares(first, rows, row, channels * width);
      } else {
        for (int64_t k = 0; k < channels; ++k) {
          total += sum_of_squares(first + k * width, rows, row, used);
        }
      }
    }
  });
  return total;
}

}  // namespace

void write_weight(const Convolution& p) {
  if (planes::suits_weights(p)) return planes::write_weights(p, {});
  const WeightGradient gradient(p);
  const Plan& plan = gradient.plan();
  const int64_t outputs = p.output.size[1];
  gradient.for_each_piece([&](int64_t, const Piece& piece, const Blocked& sums) {
    const Blocked weights = blocked_weights(p.weight.slice(0, piece.set * outputs, outputs),
                                            p.groups, sums.size[kGroup]);
    unpack(sums,
           plan.chunk_of(weights, piece.chunk).slice(kChannel, piece.first_channel, piece.channels),
           plan.groups_in(piece.chunk));
  });
}

void write_weight_norms(const Convolution& p, const View<1>& norms) {
  if (planes::suits_weights(p)) return planes::write_weights(p, norms);
  const WeightGradient gradient(p);
  std::vector<double> squares(gradient.pieces());
  gradient.for_each_piece([&](int64_t index, const Piece& piece, const Blocked& sums) {
    squares[index] = sum_of_squares(sums, gradient.plan().groups_in(piece.chunk), piece.channels);
  });
  write_roots(squares, norms);
}

}  // namespace gradops::conv
