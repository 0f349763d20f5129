#include "team.h"

#include <vector>

#include "across.h"
#include "along.h"
#include "walker.h"

namespace gradops::prodgrad {
namespace {

// A walker for each worker, in that worker's scratch.
template <template <class, class> class Sweeps, class A, class T>
class Crew {
 public:
  static int64_t scratch_bytes(const Params& p, const Plan& plan, int64_t steps) {
    return Stage<T>::scratch_bytes(p, plan) + Ledger<A>(p, plan, steps).bytes;
  }

  Crew(const Params& p, const Plan& plan, int64_t workers, int64_t steps,
       const cpu::Scratch<char>& scratch) {
    stages_.reserve(workers), walkers_.reserve(workers);
    for (int64_t worker = 0; worker < workers; ++worker) {
      const Ledger<A> ledger(p, plan, steps, scratch[worker] + Stage<T>::scratch_bytes(p, plan));
      walkers_.emplace_back(p, plan, stages_.emplace_back(p, plan, scratch[worker]), ledger);
    }
  }

  const Stage<T>& stage(int64_t worker) const { return stages_[worker]; }

  // On a copy, so that workers do not keep writing next to each other.
  bool walk_alone(int64_t worker, const Bundle& bundle) const {
    return Member(walkers_[worker]).walk_alone(bundle);
  }

  bool walk_together(int64_t workers, const Bundle& bundle) {
    return Member::walk_together(std::span(walkers_).first(workers), bundle);
  }

 private:
  using Member = Walker<Sweeps, A, T>;

  std::vector<Stage<T>> stages_;
  std::vector<Member> walkers_;
};

template <template <class, class> class Sweeps, bool Directed, class T>
class TeamOf final : public Team {
 public:
  TeamOf(const Params& p, const Plan& plan, int64_t workers, int64_t steps)
      : scratch_(workers, CarefulCrew::scratch_bytes(p, plan, steps)),
        fast_(p, plan, workers, steps, scratch_),
        careful_(p, plan, workers, steps, scratch_) {}

  void walk_alone(int64_t worker, const Bundle& bundle) override {
    if (!fast_.walk_alone(worker, bundle)) careful_.walk_alone(worker, bundle);
  }

  void walk_together(int64_t workers, const Bundle& bundle) override {
    if (!fast_.walk_together(workers, bundle)) careful_.walk_together(workers, bundle);
  }

  void write_empty_result(int64_t worker, const Bundle& block) override {
    fast_.stage(worker).write_empty_result(block);
  }

 private:
  using CarefulCrew = Crew<Sweeps, Algebra<Careful<V>, Directed>, double>;

  cpu::Scratch<char> scratch_;
  Crew<Sweeps, Algebra<Fast<V>, Directed>, T> fast_;
  CarefulCrew careful_;
};

template <template <class, class> class Sweeps, class T>
std::unique_ptr<Team> make(const Params& p, const Plan& plan, int64_t workers, int64_t steps) {
  if (p.directed) return std::make_unique<TeamOf<Sweeps, true, T>>(p, plan, workers, steps);
  return std::make_unique<TeamOf<Sweeps, false, T>>(p, plan, workers, steps);
}

}  // namespace

std::unique_ptr<Team> make_team(const Params& p, const Plan& plan, int64_t workers, int64_t steps) {
  if (p.dtype[kInput] == DType::kFloat64) {
    return (plan.along ? make<Along, double> : make<Across, double>)(p, plan, workers, steps);
  }
  return (plan.along ? make<Along, float> : make<Across, float>)(p, plan, workers, steps);
}

}  // namespace gradops::prodgrad
