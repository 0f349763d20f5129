// A strip of rows is transposed into cells, multiplied there with a row in each lane, and
// transposed back. Each operand's cells keep its own order, so the layouts may differ for free.
#include "short_rows.h"

#include <gradops/cpu/tile.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#include "across.h"
#include "range_flags.h"

namespace gradops::prodgrad {
namespace {

using Native = Algebra<NativeRange<V>, false>;

// A transposed strip has this many columns, each of one row or several.
constexpr int64_t kColumns = kChains * kLanes;
// Shorter columns would not repay their loops, and longer ones would leave memory idle.
constexpr int64_t kLeastColumnBytes = 160;
// The most elements in a row.
constexpr int64_t kMaxSpan = 256;
// Longer lines, or more of them side by side, fill vectors by themselves.
constexpr int64_t kMaxContiguousSteps = 31, kMaxAdjacentLines = 15;
// Reading the range flags stalls the processor, so several strips share a check.
constexpr int64_t kStripsPerCheck = 16;
// How many elements ahead to prefetch.
constexpr int64_t kAhead = 1024;

// The lines' axis, as the rows and the lines within each.
struct Rows {
  explicit Rows(const Params& p)
      : rows(p.lines.dim[p.lines.rank - 1]),
        lines(p.lines.rank > 1 ? p.lines.dim[0] : Dim{1, {}}),
        span(lines.size * p.steps.size) {
    const int64_t bytes = size_of(accumulator_of(p.dtype[kInput]));
    while (0 < span && joined * span < kLeastColumnBytes / bytes) joined *= 2;
  }

  int64_t strip_rows() const { return joined * kColumns; }

  // The padding starts each operand's cells on another set of the L1 cache.
  int64_t cells() const { return (joined * span + 5) * kColumns; }

  // A column has `joined` by `lines.size` lines. One call of a microkernel takes the longer side.
  int64_t planes() const { return greater(joined, lines.size); }
  int64_t calls() const { return lesser(joined, lines.size); }

  Dim rows, lines;
  int64_t span;        // The elements in a row.
  int64_t joined = 1;  // The rows in a strip's column.
};

// One operand's part of a strip.
template <class T>
class Cells {
 public:
  Cells(const Params& p, const Rows& shape, Operand operand, T* cells)
      : cells_(cells), is_total_(p.is_total(operand)) {
    const int64_t joined = shape.joined, row_stride = shape.rows.stride[operand];
    int64_t span = shape.lines.size, stride = row_stride / span, line_stride = 1;
    if (!is_total_) {
      span = shape.span, stride = 1, line_stride = shape.lines.stride[operand];
      step_stride_ = p.steps.dim[0].stride[operand];
      origin_ = greater(-step_stride_, 0) * (p.steps.size - 1);  // A reversed line starts last.
    }
    plane_stride_ = line_stride, call_stride_ = span;
    if (shape.planes() > shape.lines.size) std::swap(plane_stride_, call_stride_);
    view_ = {p.data[operand],
             p.dtype[operand],
             {joined * span, 1, shape.rows.size / joined},
             {stride, 0, joined * row_stride}};
    view_ = view_.slice(0, -origin_, view_.size[0]);
  }

  void load(int64_t strip) const {
    // A missing gradient is all ones.
    if (!view_.data) return std::fill(cells_, cells_ + view_.size[0] * kColumns, 1);
    if (is_total_) return cpu::copy(view_.slice(2, strip * kColumns, kColumns), tile());
    for_each_square(strip, [](auto* corner, int64_t length, T* cell) GRADOPS_INLINE_LAMBDA {
      transpose(corner, length, cell, kColumns);
    });
  }

  void store(int64_t strip) const {
    if (is_total_) return cpu::copy(tile(), view_.slice(2, strip * kColumns, kColumns));
    for_each_square(strip, [](auto* corner, int64_t length, T* cell) GRADOPS_INLINE_LAMBDA {
      transpose(cell, kColumns, corner, length);
    });
  }

  // The microkernel's prefetches are aimed at the next strip, so that memory is never idle.
  Matrix<T> matrix(int64_t strip, int64_t call) const {
    const uintptr_t next = uintptr_t(view_.slice(2, (strip + 1) * kColumns, 0).data);
    return {cells_ + (origin_ + call * call_stride_) * kColumns, step_stride_ * kColumns,
            plane_stride_ * kColumns, int64_t(next - uintptr_t(cells_)) / int64_t{sizeof(T)}};
  }

 private:
  using Row = cpu::Vec<T>;
  static constexpr int kSide = cpu::kLanes<Row>;

  cpu::Tile<T> tile() const { return {cells_, kColumns, 0}; }

  template <class From, class To>
  static GRADOPS_INLINE void transpose(const From* from, int64_t from_stride, To* to,
                                       int64_t to_stride) {
    Row square[kSide];
    cpu::unroll<kSide>([&](auto k) GRADOPS_INLINE_LAMBDA {
      square[k] = cpu::Prefix<Row>(kSide).load(from);
      from = cpu::opaque(from + from_stride);
    });
    cpu::interleave(square);
    cpu::unroll<kSide>([&](auto k) GRADOPS_INLINE_LAMBDA {
      cpu::Prefix<Row>(kSide).store(to, square[k]);
      to = cpu::opaque(to + to_stride);
    });
  }

  // Unlike `cpu::copy`, this prefetches one stream, and needs no masks: a column's last square
  // overlaps the one before.
  template <class F>
  GRADOPS_INLINE void for_each_square(int64_t strip, F&& f) const {
    const int64_t length = view_.size[0];
    dispatch_within<T>(view_.dtype, [&, cells = cells_]<class S>(S) {
      S* rows = view_.at<S>(0, 0, strip * kColumns);
      for (int64_t column = 0; column < kColumns; column += kSide, rows += kSide * length) {
        for (int64_t k = 0; k < length; k += kSide) {
          cpu::unroll<kSide * kSide * sizeof(S) / 64>([&](auto line) GRADOPS_INLINE_LAMBDA {
            cpu::prefetch(rows, k * kSide + line * 64 / sizeof(S) + kAhead);
          });
          const int64_t first = lesser(k, length - kSide);
          f(rows + first, length, cells + first * kColumns + column);
        }
      }
    });
  }

  T* cells_;
  bool is_total_;
  View<3> view_;
  int64_t origin_ = 0, step_stride_ = 0, plane_stride_, call_stride_;
};

// One worker's scratch, and the loops that use it.
template <Readout Out, class T>
class Strips {
 public:
  static int64_t scratch_bytes(const Params& p, const Rows& shape) {
    return (2 + p.backward) * shape.cells() * sizeof(T) + slots(p, shape) * sizeof(V);
  }

  Strips(const Params& p, const Rows& shape, char* scratch)
      : p_(p),
        shape_(shape),
        prefixes_(reinterpret_cast<V*>(scratch)),
        input_(p, shape, kInput, cells(0)),
        grad_(p, shape, kOutput, cells(1)),
        result_(p, shape, p.result(), cells(1 + p.backward)) {}

  // Returns whether the results are valid.
  bool multiply(int64_t first, int64_t end) {
    // It may be only the narrowing of a result that underflowed, which the hint avoids.
    while (!try_strips(first, end)) {
      if (std::exchange(is_tiny_, true)) return false;
    }
    return true;
  }

 private:
  using Microkernel = AcrossLines<Native, T>;
  using Operands = Block<Native, T>;

  // A backward pass has the lines' prefixes and adjoints, and each step's prefixes.
  static int64_t slots(const Params& p, const Rows& shape) {
    return p.backward * kChains * (2 * shape.planes() + p.steps.size);
  }

  T* cells(int index) const {
    return reinterpret_cast<T*>(prefixes_ + slots(p_, shape_)) + index * shape_.cells();
  }

  bool try_strips(int64_t first, int64_t end) const {
    const auto is_in_range = [] { return take_range_flags() == RangeStatus::kValid; };
    // Narrowing a valid result to float16 may raise a range flag, which must not count.
    const bool may_raise = p_.dtype[p_.result()] == DType::kFloat16;
    bool is_valid = true;
    for (int64_t strip = first; strip < end; ++strip) {
      input_.load(strip);
      if (p_.backward) grad_.load(strip);
      is_valid &= multiply_cells(strip);
      if (may_raise) is_valid &= is_in_range();
      result_.store(strip);
      if (may_raise) take_range_flags();
    }
    return is_in_range() && is_valid;
  }

  // Returns false if a backward pass meets an infinity or NaN.
  bool multiply_cells(int64_t strip) const {
    const int64_t bounds[] = {0, p_.steps.size};
    bool is_finite = true;
    for (int64_t k = 0; k < shape_.calls(); ++k) {
      const Operands block{input_.matrix(strip, k),
                           {},
                           grad_.matrix(strip, k),
                           {},
                           result_.matrix(strip, k),
                           shape_.planes(),
                           kColumns,
                           1,
                           bounds,
                           is_tiny_};
      if (p_.backward) {
        is_finite &= backward(block);
      } else {
        Microkernel::template whole_lines<Out>(block);
      }
    }
    return is_finite;
  }

  bool backward(const Operands& block) const {
    const int64_t count = shape_.planes() * kChains;
    V *const adjoints = prefixes_ + count, *const step_prefixes = adjoints + count;
    for (int64_t slot = 0; slot < count; ++slot) {
      const T* const grad = block.grad.at(0, slot % kChains * kLanes);
      prefixes_[slot] = Native::one();
      adjoints[slot] = Out == Readout::kTotal
                           ? Mask(kLanes).load(grad + slot / kChains * block.grad.plane_stride)
                           : V{};
    }
    Microkernel::template backward<Out, true>(block, prefixes_, adjoints, step_prefixes);
    V poison[kChains] = {};
    for (int64_t slot = 0; slot < count; slot += kChains) {
      cpu::unroll<kChains>([&](auto k) { poison[k] += adjoints[slot + k] * 0; });
    }
    return cpu::lane_sum(std::reduce(poison, poison + kChains, V{})) == 0;
  }

  const Params& p_;
  const Rows shape_;
  V* const prefixes_;
  const Cells<T> input_, grad_, result_;
  bool is_tiny_ = false;
};

template <Readout Out, class T>
bool multiply_strips(const Params& p, const Rows& shape, int64_t strips) {
  const int64_t workers = lesser(cpu::workers_for(p.lines.size * p.steps.size), strips);
  const cpu::Scratch<char> scratch(workers, Strips<Out, T>::scratch_bytes(p, shape));
  std::atomic<bool> is_valid = true;
  cpu::parallel_ranges(workers, strips, [&](int64_t worker, int64_t first, int64_t end) {
    const DefaultEnvironment environment;
    Strips<Out, T> own(p, shape, scratch[worker]);
    for (int64_t strip = first; strip < end && is_valid; strip += kStripsPerCheck) {
      if (!own.multiply(strip, lesser(strip + kStripsPerCheck, end))) is_valid = false;
    }
  });
  return is_valid;
}

template <class T>
auto multiplier(Readout readout) {
  return readout == Readout::kTotal       ? multiply_strips<Readout::kTotal, T>
         : readout == Readout::kInclusive ? multiply_strips<Readout::kInclusive, T>
                                          : multiply_strips<Readout::kExclusive, T>;
}

}  // namespace

bool has_short_rows(const Params& p) {
  if (p.directed || p.is_segmented() || p.lines.rank > 2 || p.steps.rank > 1) return false;
  const Rows shape(p);
  const auto& [rows, lines, span, joined] = shape;
  if (span < 2 || span > kMaxSpan) return false;

  bool fills_vectors = true;
  for (const Operand operand : {kInput, kOutput, kGradInput}) {
    if (!p.data[operand]) continue;
    const int64_t across = lines.stride[operand], along = std::abs(p.steps.dim[0].stride[operand]);
    if (p.is_total(operand)) {
      if (lines.size > 1 && rows.stride[operand] != lines.size * across) return false;
      continue;
    }
    const bool has_adjacent_lines = lines.size > 1 && across == 1 && along == lines.size;
    const bool has_adjacent_steps = along == 1 && (lines.size == 1 || across == p.steps.size);
    if (rows.stride[operand] != span || !(has_adjacent_lines || has_adjacent_steps)) return false;
    fills_vectors &=
        across == lines.stride[kInput] &&
        (has_adjacent_lines ? lines.size > kMaxAdjacentLines : p.steps.size > kMaxContiguousSteps);
  }
  return !fills_vectors;
}

void multiply_short_rows(Params& p) {
  const Rows shape(p);
  // A few rows alone would be multiplied in another order, and so round unlike the rest.
  const int64_t strips = (shape.rows.size - kColumns) / shape.strip_rows();
  const auto multiply = p.dtype[kInput] == DType::kFloat64 ? multiplier<double>(p.readout)
                                                           : multiplier<float>(p.readout);
  if (strips < 2 || !multiply(p, shape, strips)) return;

  const int64_t done = strips * shape.strip_rows();
  for (int k = 0; k < kOperands; ++k) {
    if (!p.data[k]) continue;
    p.data[k] = static_cast<char*>(p.data[k]) + done * shape.rows.stride[k] * size_of(p.dtype[k]);
  }
  p.lines.dim[p.lines.rank - 1].size -= done;
  p.lines.size -= done * shape.lines.size;
}

}  // namespace gradops::prodgrad
