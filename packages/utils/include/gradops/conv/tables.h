// The tables of offsets that products run on: of a box's pixels, and of a kernel's taps.
#pragma once

#include <gradops/conv/patch.h>
#include <gradops/cpu/slide.h>

#include <vector>

namespace gradops::conv {

// Each pixel's offsets in a patch and in a target. An entry is a cpu::Row or a cpu::Term, or else a
// cpu::Line of adjacent pixels.
template <class Entry>
class PixelTable {
 public:
  PixelTable(const Patch& patch, const Index& target_strides, int64_t workers)
      : patch_strides_(patch.step_strides()),
        target_strides_(target_strides),
        row_stride_(patch.stencil()[2].stride),
        entries_(workers, volume(entry_counts(patch.extent()))),
        held_(workers) {}

  // Most boxes are alike, so a worker keeps its last table.
  std::span<const Entry> of(int64_t worker, const Index& extent) {
    const Index counts = entry_counts(extent);
    if (held_[worker] != extent) {
      held_[worker] = extent;
      Entry* entry = entries_[worker];
      const Index patch = patch_strides_, target = target_strides_;
      for_each_index(counts, [&](Index at) {
        if constexpr (kLines) {
          const int64_t first = extent[3] * at[3] / counts[3];
          const int64_t count = extent[3] * (at[3] + 1) / counts[3] - first;
          at[3] = first;
          *entry++ = {dot(at, patch), dot(at, target), count, at[2] * row_stride_};
        } else {
          *entry++ = {dot(at, patch), dot(at, target)};
        }
      });
    }
    return {entries_[worker], size_t(volume(counts))};
  }

 private:
  static constexpr bool kLines = std::is_same_v<Entry, cpu::Line>;

  static Index entry_counts(Index extent) {
    if (kLines) extent[3] = ceil_div(extent[3], cpu::kLongestLine);
    return extent;
  }

  Index patch_strides_, target_strides_;
  int64_t row_stride_;
  cpu::Scratch<Entry> entries_;
  std::vector<Index> held_;
};

// Calls f(tap, entry) for each tap of each source channel, in the patch's order, with its offsets in
// the patch and in `weights`. For lines, only the taps that start one.
template <class Entry, class F>
void for_each_tap(const Patch& patch, const Blocked& weights, F&& f) {
  const Stencil& stencil = patch.stencil();
  const Index kernel = per_axis([&](int axis) { return stencil[axis].taps; });
  const Index strides = axis_strides(weights);
  std::vector<int64_t> offsets;
  for_each_index(kernel, [&](const Index& tap) { offsets.push_back(patch.tap_offset(tap)); });

  const int64_t channels = weights.size[kSourceChannel];
  for (int64_t outer = 0; outer < (patch.is_planar() ? channels : 1); ++outer) {
    const int64_t* offset = offsets.data();
    for_each_index(kernel, [&](const Index& tap) {
      for (int64_t inner = 0; inner < (patch.is_planar() ? 1 : channels); ++inner) {
        const int64_t channel = outer + inner;
        const int64_t in_patch = *offset + channel * patch.layout().stride[kChannel];
        const int64_t in_weights = dot({channel, tap[1], tap[2], tap[3]}, strides);
        if constexpr (!std::is_same_v<Entry, cpu::Line>) {
          f(tap, Entry{in_patch, in_weights});
        } else if (const int64_t count = stencil[3].line_from(tap[3], cpu::kLongestLine)) {
          f(tap, Entry{in_patch, in_weights, count, stencil[2].shift(tap[2])});
        }
      }
      ++offset;
    });
  }
}

}  // namespace gradops::conv
