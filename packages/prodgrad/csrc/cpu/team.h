// The workers of one call. Each walks a bundle with fast numbers, and again with careful ones if
// that fails.
#pragma once

#include <memory>

#include "plan.h"

namespace gradops::prodgrad {

class Team {
 public:
  virtual ~Team() = default;

  // From within that worker, in the default floating-point environment.
  virtual void walk_alone(int64_t worker, const Bundle& bundle) = 0;
  virtual void write_empty_result(int64_t worker, const Bundle& block) = 0;

  // From outside the workers.
  virtual void walk_together(int64_t workers, const Bundle& bundle) = 0;
};

// `steps` is the most that one worker will have to walk.
std::unique_ptr<Team> make_team(const Params& p, const Plan& plan, int64_t workers, int64_t steps);

}  // namespace gradops::prodgrad
