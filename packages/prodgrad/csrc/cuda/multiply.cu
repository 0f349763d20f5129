// Every op is a scan of the prefixes and, in the backward pass, one of the suffixes. A line of one
// tile takes one kernel. A longer one takes three: `survey` sums up each tile, `link` scans those
// sums, and `finish` does each tile, knowing what enters it. No block waits for another.
//
// The numbers are always careful: a GPU has no range flags, and has arithmetic to spare.
#include "offsets.cuh"
#include "pack.cuh"

namespace gradops::prodgrad {
namespace {

// A stretch for each tile of each line, or null if a team takes its tiles in turn.
template <class P>
struct Links {
  Stretch<typename P::Factor>* prefixes;
  Stretch<typename P::Suffix>* suffixes;
};

template <class P>
__global__ void __launch_bounds__(kThreads, 1)
    survey(const __grid_constant__ Params p, const Teams teams, const Links<P> links) {
  for (int64_t task = blockIdx.x; task < teams.tiles * teams.groups; task += gridDim.x) {
    int64_t tile = task;
    const int64_t line = teams.line(cuda::peel(tile, teams.groups));
    const bool writes = teams.member() == 0 && line < teams.lines;
    const P pack(p, line, tile * teams.members + teams.member());

    auto prefix = P::no_prefix();
    scan<false>(teams, pack.prefix(), prefix);
    if (writes) links.prefixes[tile * teams.lines + line] = prefix;
    if constexpr (P::kBackward) {
      auto suffix = P::no_suffix();
      scan<true>(teams, pack.suffix(), suffix);
      if (writes) links.suffixes[tile * teams.lines + line] = suffix;
    }
  }
}

// Replaces each stretch by what enters it, from the first on or from the last back.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    link(const Teams teams, Stretch<T>* stretches, int64_t count, bool from_last, Stretch<T> none) {
  for (int64_t group = blockIdx.x; group < teams.groups; group += gridDim.x) {
    const int64_t line = teams.line(group);
    Stretch<T> carry = none;
    for (int64_t tile = 0; tile < teams.tiles; ++tile) {
      const int64_t k = tile * teams.members + teams.member();
      const int64_t at = (from_last ? count - 1 - k : k) * teams.lines + line;
      const bool exists = k < count && line < teams.lines;
      Stretch<T> own = none;
      if (exists) own = stretches[at];
      const Stretch<T> entering = scan<false>(teams, own, carry);
      if (exists) stretches[at] = entering;
    }
  }
}

template <class P>
__global__ void __launch_bounds__(kThreads, 1)
    finish(const __grid_constant__ Params p, const Teams teams, const Links<P> links,
           int64_t first_task, int64_t tasks) {
  for (int64_t task = first_task + blockIdx.x; task < tasks; task += gridDim.x) {
    int64_t tile = task;
    const int64_t line = teams.line(cuda::peel(tile, teams.groups));
    auto prefix = P::no_prefix();
    [[maybe_unused]] auto suffix = P::no_suffix();
    if (links.prefixes && line < teams.lines) {
      prefix = links.prefixes[tile * teams.lines + line];
      if constexpr (P::kBackward) suffix = links.suffixes[tile * teams.lines + line];
    }

    for (const int64_t end = links.prefixes ? tile + 1 : teams.tiles; tile < end; ++tile) {
      const P pack(p, line, tile * teams.members + teams.member());
      const auto entering = scan<false>(teams, pack.prefix(), prefix).value;
      if constexpr (P::kBackward) {
        pack.write_gradient(entering, scan<true>(teams, pack.suffix(), suffix).value);
      } else {
        pack.write_output(entering);
      }
    }
  }
}

template <class P>
class Plan {
 public:
  explicit Plan(const Params& p)
      : p_(p),
        teams_(p.lines.size, p.lines_are_adjacent() ? p.lines.dim[0].size : 1, P::per_line(p)) {
    // The forward pass can carry its prefix from tile to tile, given lines enough to fill a GPU.
    constexpr int64_t kEnoughBlocks = 1024;
    const bool is_linked = teams_.tiles > 1 && (P::kBackward || teams_.groups < kEnoughBlocks);
    links_ = is_linked ? teams_.tiles * teams_.lines : 0;
  }

  int64_t workspace_bytes() const {
    return links_ * (sizeof(Stretch<Factor>) + P::kBackward * sizeof(Stretch<Suffix>));
  }

  void run(void* workspace, Stream stream) const {
    const auto shape = [&](int64_t blocks, const Teams& teams) {
      return cuda::Launch{blocks, kThreads, shared_bytes<Suffix>(teams), stream};
    };
    if (!links_) {
      return cuda::launch(finish<P>, shape(teams_.groups, teams_), p_, teams_, {}, 0,
                          teams_.groups);
    }

    auto* const prefixes = static_cast<Stretch<Factor>*>(workspace);
    const Links<P> links{prefixes, reinterpret_cast<Stretch<Suffix>*>(prefixes + links_)};
    const int64_t tiles = teams_.tiles, tasks = tiles * teams_.groups;
    cuda::launch(survey<P>, shape(tasks, teams_), p_, teams_, links);

    const Teams linkers(teams_.lines, teams_.lines, tiles);
    const cuda::Launch linking = shape(linkers.groups, linkers);
    cuda::launch(link<Factor>, linking, linkers, links.prefixes, tiles, false, P::no_prefix());
    if constexpr (P::kBackward) {
      cuda::launch(link<Suffix>, linking, linkers, links.suffixes, tiles, true, P::no_suffix());
    }

    // The total of a whole line comes out of its last tile.
    const bool only_last = !P::kBackward && p_.readout == Readout::kTotal && !p_.is_segmented();
    const int64_t first = only_last ? tasks - teams_.groups : 0;
    cuda::launch(finish<P>, shape(tasks - first, teams_), p_, teams_, links, first, tasks);
  }

 private:
  using Factor = typename P::Factor;
  using Suffix = typename P::Suffix;

  const Params& p_;
  Teams teams_;
  int64_t links_;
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
