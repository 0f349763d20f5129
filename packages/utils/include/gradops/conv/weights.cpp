// The weight gradient. The rows of the product are taps, and its terms are pixels.
#include <gradops/conv/engine.h>
#include <gradops/conv/patch.h>
#include <gradops/conv/pixel_table.h>
#include <gradops/conv/plan.h>
#include <gradops/cpu/gemm.h>

#include <numeric>

namespace gradops::conv {
namespace {

// A piece's sums stay in the L2 cache while boxes pass, unless one panel of them is larger.
constexpr int64_t kSumBytes = 320 << 10;

// Runs of pixels are kept short enough for the L1 cache to hold a panel of the gradient.
constexpr int64_t kRunBytes = 24 << 10;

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
        plan_(make_stencil(p, p.set_size(), false), p.input, p.output, p.groups, false),
        piece_channels_(choose_piece_channels()),
        boxes_(plan_.boxes(piece_channels_, pieces())),
        // With too few pieces for the workers, each piece's boxes are shared out too.
        shares_(shares_evenly(pieces(), plan_.workers)
                    ? 1
                    : lesser(plan_.workers / std::gcd(pieces(), plan_.workers), boxes_.count())),
        run_(lesser(cpu::longest_run(terms()), kRunBytes / panel_bytes())),
        patch_(plan_.stencil, boxes_.extent(), plan_.source, plan_.chunk_blocks, plan_.planar,
               plan_.workers),
        tiles_(plan_.target_buffer(boxes_.extent(), piece_channels_, plan_.workers)),
        pixels_(boxes_.extent(), patch_.step_strides(),
                axis_strides(plan_.is_target_in_place() ? plan_.target : tiles_.layout()),
                plan_.workers),
        sums_(make_sums(shares_ > 1 ? pieces() * shares_ : plan_.workers)),
        subtotals_(make_sums(boxes_per_subtotal() < boxes_.count() ? plan_.workers : 0)) {
    const Index kernel = per_axis([&](int axis) { return plan_.stencil[axis].taps; });
    patch_.for_each_term(kernel, [&](int64_t channel, const Index& tap) {
      rows_.push_back({patch_.tap_offset(tap) + channel * patch_.layout().stride[kChannel],
                       dot({channel, tap[1], tap[2], tap[3]}, axis_strides(sums_.layout()))});
    });
  }

  const Plan& plan() const { return plan_; }
  int64_t pieces() const { return p_.sets * plan_.chunks() * channel_parts(); }

  // Calls finish(index, piece, sums) for each piece, on the workers.
  template <class F>
  void for_each_piece(F&& finish) {
    cpu::parallel_for(plan_.workers, pieces() * shares_, [&](int64_t worker, int64_t task) {
      const int64_t index = task / shares_, share = task % shares_, boxes = boxes_.count();
      const Blocked sums = sums_[shares_ > 1 ? task : worker];
      sum(worker, piece(index), boxes * share / shares_, boxes * (share + 1) / shares_, sums);
      if (shares_ == 1) finish(index, piece(index), sums);
    });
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

  void sum(int64_t worker, const Piece& piece, int64_t begin, int64_t end, const Blocked& sums) {
    const int64_t period = boxes_per_subtotal();
    for (int64_t first = begin; first < end; first += period) {
      const Blocked subtotal = first == begin ? sums : subtotals_[worker];
      for (int64_t box = first; box < lesser(first + period, end); ++box) {
        multiply_box(worker, piece, boxes_[box], subtotal, box > first);
      }
      if (first > begin) add(subtotal, sums, sums_.elements());
    }
  }

  void multiply_box(int64_t worker, const Piece& piece, const Box& box, const Blocked& sums,
                    bool accumulate) {
    const auto part_of = [&](const Blocked& features) {
      return plan_.chunk_of(features, piece.chunk)
          .slice(kBatch, piece.set * p_.set_size(), p_.set_size());
    };
    const int64_t groups = plan_.groups_in(piece.chunk);
    const Blocked patch = patch_.load(worker, part_of(plan_.source), groups, box);
    Blocked gradient = slice_axes(part_of(plan_.target), box.first, box.extent)
                           .slice(kChannel, piece.first_channel, piece.channels);
    if (!plan_.is_target_in_place()) {
      pack(gradient, tiles_[worker], groups);
      gradient = tiles_[worker];
    }

    for (int64_t block = 0; block < plan_.blocks_in(piece.chunk); ++block) {
      cpu::multiply({.dtype = plan_.dtype,
                     .a = address(patch, block * patch.stride[kBlock]),
                     .b = address(gradient, block * gradient.stride[kBlock]),
                     .c = address(sums, block * sums.stride[kBlock]),
                     .rows = rows_,
                     .terms = pixels_.of(worker, box.extent),
                     .vectors = plan_.vectors(piece.channels),
                     .run = run_,
                     .lanewise = plan_.lanes == Lanes::kGroups,
                     .accumulate = accumulate});
    }
  }

  const Convolution& p_;
  Plan plan_;
  int64_t piece_channels_;
  Boxes boxes_;
  int64_t shares_, run_;
  Patch patch_;
  Buffer tiles_;
  PixelTable<cpu::Term> pixels_;
  Buffer sums_, subtotals_;
  std::vector<cpu::Row> rows_;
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
      double run = 0;
      for (int lane = 0; lane < cpu::kLanes<V>; ++lane) run += sum[lane];
      total += run;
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
  WeightGradient gradient(p);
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
  WeightGradient gradient(p);
  std::vector<double> squares(gradient.pieces());
  gradient.for_each_piece([&](int64_t index, const Piece& piece, const Blocked& sums) {
    squares[index] = sum_of_squares(sums, gradient.plan().groups_in(piece.chunk), piece.channels);
  });
  const int64_t each = gradient.pieces() / p.sets;
  dispatch(norms.dtype, [&]<class T>(T) {
    for (int64_t set = 0; set < p.sets; ++set) {
      const auto first = squares.begin() + set * each;
      *norms.at<T>(set) = narrow<T>(std::sqrt(std::accumulate(first, first + each, 0.0)));
    }
  });
}

}  // namespace gradops::conv
