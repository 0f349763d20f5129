// A padded copy of what a box reads. Tap t of step j lies at dot(j, step_strides) + tap_offset(t).
#pragma once

#include <gradops/conv/plan.h>

namespace gradops::conv {

class Patch {
 public:
  // One for each worker, for a chunk of the source and boxes of up to `extent` steps.
  Patch(const Plan& plan, const Index& extent);

  const Stencil& stencil() const { return plan_.stencil; }
  const Index& extent() const { return extent_; }
  bool is_planar() const { return plan_.planar; }
  const Blocked& layout() const { return buffer_.layout(); }
  const Index& step_strides() const { return step_strides_; }
  int64_t tap_offset(const Index& tap) const;

  // Whether cpu/slide.h applies, with lines of at least that many taps.
  bool can_slide(int64_t taps) const;
  // The heights, as a box's lines count them, outside of which there is only zero padding.
  std::pair<int64_t, int64_t> unpadded_heights(const Box& box) const;

  // The part of `source` that a box spans, without padding. Empty if most of it goes unread.
  Blocked reach(Blocked source, const Box& box) const;

  // Fills a worker's patch from the first `groups` groups of `source`, and returns it.
  Blocked load(int64_t worker, const Blocked& source, int64_t groups, const Box& box) const;

 private:
  void fill(const Blocked& patch, const Blocked& source, int64_t groups, const Box& box,
            int axis) const;

  const Plan& plan_;
  Index extent_;
  Buffer buffer_;
  Index step_strides_;
};

}  // namespace gradops::conv
