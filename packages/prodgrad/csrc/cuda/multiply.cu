// Every op is a scan of the prefixes and, in the backward pass, one of the suffixes. A team takes a
// span of one or more tiles. If that is not the whole line, it takes three kernels: `survey` sums
// up each span, `link` scans those sums, and `finish` does each span, knowing what enters it. No
// block waits for another.
//
// What passes between threads is always in careful numbers, since a GPU has no range flags.
#include "offsets.cuh"
#include "pack.cuh"
#include "plain_pack.cuh"

namespace gradops::prodgrad {
namespace {

template <class P>
struct Spans {
  int64_t count;  // In each line.
  int64_t tiles;  // In each span.
  // A stretch for each span of each line, unless there is only one.
  Stretch<typename P::Factor>* prefixes;
  Stretch<typename P::Suffix>* suffixes;
};

// One span of one group of lines, as a thread sees it.
template <class P>
struct Task {
  const Params& p;
  const Teams& teams;
  int64_t line, link, first_tile, last_tile;

  __device__ __forceinline__ Task(const Params& p, const Teams& teams, const Spans<P>& spans,
                                  int64_t index)
      : p(p), teams(teams) {
    line = teams.line(cuda::peel(index, teams.groups));
    link = spans.count > 1 && line < teams.lines ? index * teams.lines + line : -1;
    first_tile = index * spans.tiles;
    last_tile = lesser(first_tile + spans.tiles, teams.tiles) - 1;
  }

  __device__ __forceinline__ P pack(int64_t tile) const {
    return P(p, line, tile * teams.members + teams.member());
  }
};

template <class P>
__global__ void __launch_bounds__(kThreads, P::kResidentBlocks)
    survey(const __grid_constant__ Params p, const Teams teams, const Spans<P> spans) {
  for (int64_t index = blockIdx.x; index < spans.count * teams.groups; index += gridDim.x) {
    const Task<P> task(p, teams, spans, index);
    auto prefix = P::no_prefix();
    [[maybe_unused]] auto suffix = P::no_suffix();
    for (int64_t tile = task.first_tile; tile <= task.last_tile; ++tile) {
      const P pack = task.pack(tile);
      scan<false>(teams, pack.prefix(), prefix);
      if constexpr (P::kBackward) {
        auto later = P::no_suffix();
        scan<true>(teams, pack.suffix(), later);
        suffix = suffix.after(later);
      }
    }
    if (task.link < 0 || teams.member() != 0) continue;
    spans.prefixes[task.link] = prefix;
    if constexpr (P::kBackward) spans.suffixes[task.link] = suffix;
  }
}

// Replaces each stretch by what enters it, from the first on or from the last back.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    link(const Teams teams, Stretch<T>* stretches, int64_t count, bool from_last, Stretch<T> none) {
  for (int64_t group = blockIdx.x; group < teams.groups; group += gridDim.x) {
    const int64_t line = teams.line(group);
    // Each member has a run of them, so there is one scan however many they are.
    const int64_t first = teams.member() * teams.tiles;
    const int64_t end = line < teams.lines ? lesser(first + teams.tiles, count) : 0;
    const auto at = [&](int64_t k) -> auto& {
      return stretches[(from_last ? count - 1 - k : k) * teams.lines + line];
    };
    Stretch<T> own = none, carry = none;
#pragma unroll 4
    for (int64_t k = first; k < end; ++k) own = Stretch<T>(at(k)).after(own);
    Stretch<T> entering = scan<false>(teams, own, carry);
    for (int64_t k = first; k < end; ++k) {
      const Stretch<T> next = Stretch<T>(at(k)).after(entering);
      at(k) = entering, entering = next;
    }
  }
}

template <class P>
__device__ __forceinline__ void finish_forward(const Task<P>& task,
                                               Stretch<typename P::Factor> prefix) {
  for (int64_t tile = task.first_tile; tile <= task.last_tile; ++tile) {
    const P pack = task.pack(tile);
    pack.write_output(scan<false>(task.teams, pack.prefix(), prefix).value);
  }
}

// It meets the tiles last to first, so it first notes the prefix that enters each. A line of
// several tiles has a team of several warps, so the barriers within `scan` also order these notes.
template <class P>
__device__ __forceinline__ void finish_backward(const Task<P>& task,
                                                Stretch<typename P::Factor> prefix,
                                                Stretch<typename P::Suffix> suffix) {
  const Teams& teams = task.teams;
  const auto note = [&](int64_t tile) -> auto& {
    auto* const notes =
        cuda::shared_memory<unsigned char>() + shared_bytes<typename P::Suffix>(teams);
    const int index = (tile - task.first_tile) * teams.abreast + threadIdx.x % teams.abreast;
    return reinterpret_cast<decltype(prefix)*>(notes)[index];
  };
  for (int64_t tile = task.first_tile; tile < task.last_tile; ++tile) {
    if (teams.member() == 0) note(tile) = prefix;
    scan<false>(teams, task.pack(tile).prefix(), prefix);
  }
  for (int64_t tile = task.last_tile; tile >= task.first_tile; --tile) {
    if (tile < task.last_tile) prefix = note(tile);
    const P pack = task.pack(tile);
    const auto entering = scan<false>(teams, pack.prefix(), prefix).value;
    pack.write_gradient(entering, scan<true>(teams, pack.suffix(), suffix).value);
  }
}

template <class P>
__global__ void __launch_bounds__(kThreads, P::kResidentBlocks)
    finish(const __grid_constant__ Params p, const Teams teams, const Spans<P> spans,
           int64_t first) {
  for (int64_t index = first + blockIdx.x; index < spans.count * teams.groups; index += gridDim.x) {
    const Task<P> task(p, teams, spans, index);
    auto prefix = P::no_prefix();
    if (task.link >= 0) prefix = spans.prefixes[task.link];
    if constexpr (P::kBackward) {
      auto suffix = P::no_suffix();
      if (task.link >= 0) suffix = spans.suffixes[task.link];
      finish_backward(task, prefix, suffix);
    } else {
      finish_forward(task, prefix);
    }
  }
}

template <class P>
class Plan {
 public:
  explicit Plan(const Params& p)
      : p_(p),
        teams_(p.lines.size, p.lines_are_adjacent() ? p.lines.dim[0].size : 1, P::per_line(p)) {
    // The forward pass takes no notes, so it can do whole lines, given enough to fill a GPU.
    const bool is_whole = !P::kBackward && teams_.groups >= kEnoughBlocks;
    const int64_t most =
        is_whole ? teams_.tiles : ceil_div(kStepsPerSpan, teams_.members * P::kSteps);
    tiles_per_span_ = even_part(teams_.tiles, most);
    spans_ = ceil_div(teams_.tiles, tiles_per_span_);
  }

  int64_t workspace_bytes() const {
    return links() * (sizeof(Stretch<Factor>) + P::kBackward * sizeof(Stretch<Suffix>));
  }

  void run(void* workspace, Stream stream) const {
    const auto shape = [&](int64_t blocks, const Teams& teams, int64_t notes = 0) {
      const int64_t note_bytes = notes * teams.abreast * sizeof(Stretch<Factor>);
      return cuda::Launch{blocks, kThreads, shared_bytes<Suffix>(teams) + note_bytes, stream};
    };
    auto* const prefixes = static_cast<Stretch<Factor>*>(workspace);
    auto* const suffixes = reinterpret_cast<Stretch<Suffix>*>(prefixes + links());
    const Spans<P> spans{spans_, tiles_per_span_, prefixes, suffixes};
    const int64_t tasks = spans_ * teams_.groups;

    if (spans_ > 1) {
      cuda::launch(survey<P>, shape(tasks, teams_), p_, teams_, spans);
      const Teams linkers(teams_.lines, teams_.lines, spans_);
      const cuda::Launch linking = shape(linkers.groups, linkers);
      cuda::launch(link<Factor>, linking, linkers, prefixes, spans_, false, P::no_prefix());
      if constexpr (P::kBackward) {
        cuda::launch(link<Suffix>, linking, linkers, suffixes, spans_, true, P::no_suffix());
      }
    }

    // The total of a whole line comes out of its last span.
    const bool only_last = !P::kBackward && p_.readout == Readout::kTotal && !p_.is_segmented();
    const int64_t first = only_last ? tasks - teams_.groups : 0;
    const int64_t notes = P::kBackward ? tiles_per_span_ - 1 : 0;
    cuda::launch(finish<P>, shape(tasks - first, teams_, notes), p_, teams_, spans, first);
  }

 private:
  using Factor = typename P::Factor;
  using Suffix = typename P::Suffix;

  static constexpr int64_t kEnoughBlocks = 1024;
  // Enough to keep the workspace a small part of the input.
  static constexpr int64_t kStepsPerSpan = 1024;

  int64_t links() const { return spans_ > 1 ? spans_ * teams_.lines : 0; }

  const Params& p_;
  Teams teams_;
  int64_t tiles_per_span_, spans_;
};

// Calls f(Plan), unless there are no factors.
template <class F>
void with_plan(const Params& p, F&& f) {
  if (p.lines.size == 0 || p.steps.size == 0) return;
  const auto with_algebra = [&]<class A>(A) {
    if (!p.backward) return f(Plan<Pack<A, Pass::kForward>>(p));
    if (p.readout == Readout::kTotal) return f(Plan<Pack<A, Pass::kTotalBackward>>(p));
    f(Plan<Pack<A, Pass::kScanBackward>>(p));
  };
  if (p.dtype[kInput] != DType::kFloat64 && !p.directed && !p.is_segmented()) {
    if (!p.backward) return f(Plan<PlainPack<Pass::kForward>>(p));
    if (p.readout == Readout::kTotal) return f(Plan<PlainPack<Pass::kTotalBackward>>(p));
    return f(Plan<PlainPack<Pass::kScanBackward>>(p));
  }
  const auto with_numbers = [&]<class Numbers>(Numbers) {
    p.directed ? with_algebra(Algebra<Numbers, true>{}) : with_algebra(Algebra<Numbers, false>{});
  };
  p.dtype[kInput] == DType::kFloat64 ? with_numbers(Careful<double>{})
                                     : with_numbers(Careful<float>{});
}

}  // namespace

int64_t workspace_bytes(const Params& p) {
  int64_t bytes = 0;
  with_plan(p, [&](const auto& plan) { bytes = plan.workspace_bytes(); });
  return bytes;
}

void multiply(const Call& call, Stream stream) {
  with_plan(call.params, [&](const auto& plan) { plan.run(call.workspace, stream); });
  if (call.params.is_segmented()) finish_segments(call.params, stream);
}

}  // namespace gradops::prodgrad
