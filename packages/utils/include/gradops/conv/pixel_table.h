// The offsets of a box's pixels in a patch and in a target: a table of cpu::Row or cpu::Term.
#pragma once

#include <gradops/conv/stencil.h>
#include <gradops/cpu/runtime.h>

#include <span>
#include <vector>

namespace gradops::conv {

template <class Entry>
class PixelTable {
 public:
  PixelTable(const Index& extent, const Index& patch_strides, const Index& target_strides,
             int64_t workers)
      : patch_strides_(patch_strides),
        target_strides_(target_strides),
        entries_(workers, volume(extent)),
        held_(workers) {}

  // Most boxes are alike, so a worker keeps its last table.
  std::span<const Entry> of(int64_t worker, const Index& extent) {
    if (held_[worker] != extent) {
      held_[worker] = extent;
      Entry* entry = entries_[worker];
      const Index patch = patch_strides_, target = target_strides_;
      for_each_index(extent, [&](const Index& at) { *entry++ = {dot(at, patch), dot(at, target)}; });
    }
    return {entries_[worker], size_t(volume(extent))};
  }

 private:
  Index patch_strides_, target_strides_;
  cpu::Scratch<Entry> entries_;
  std::vector<Index> held_;
};

}  // namespace gradops::conv
