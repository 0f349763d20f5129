// A padded copy of what a box reads. Tap t of step j lies at dot(j, step_strides) + tap_offset(t).
#pragma once

#include <gradops/conv/blocked.h>

namespace gradops::conv {

class Patch {
 public:
  // For boxes of up to `extent` steps, and `blocks` blocks of `source`. If `planar`, each channel is
  // a plane of its own. If not, each pixel's channels lie together.
  Patch(const Stencil& stencil, const Index& extent, const Blocked& source, int64_t blocks,
        bool planar, int64_t workers);

  bool is_planar() const { return planar_; }
  const Blocked& layout() const { return buffer_.layout(); }
  Index step_strides() const;
  int64_t tap_offset(const Index& tap) const;

  // Calls f(channel, tap) for a group's channels and the taps below `taps`, in memory order.
  template <class F>
  void for_each_term(const Index& taps, F&& f) const {
    const int64_t channels = layout().size[kChannel];
    for (int64_t outer = 0; outer < (planar_ ? channels : 1); ++outer) {
      for_each_index(taps, [&](const Index& tap) {
        for (int64_t inner = 0; inner < (planar_ ? 1 : channels); ++inner) f(outer + inner, tap);
      });
    }
  }

  // Fills a worker's patch from the first `groups` groups of `source`, and returns it.
  Blocked load(int64_t worker, const Blocked& source, int64_t groups, const Box& box) const;

 private:
  void fill(const Blocked& patch, const Blocked& source, int64_t groups, const Box& box,
            int axis) const;

  Stencil stencil_;
  Index extent_;
  bool planar_;
  Buffer buffer_;
};

}  // namespace gradops::conv
