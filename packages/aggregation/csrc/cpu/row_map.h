// Padding, stride and dilation along a row are each a sparse map with coefficients of one:
//
//   to[k] = the sum of from[s] over the sources s of k.
//
// RowMap compiles such a map into vector shuffles once, and then applies it to many rows. So every
// geometry runs the same loops, and a narrow map, which is mostly border, is not left to scalar code.
#pragma once

#include <gradops/cpu/simd.h>

#include <algorithm>
#include <vector>

namespace gradops::aggregation {

using namespace cpu;

template <class V>
class RowMap {
 public:
  using Acc = Lane<V>;

  // for_each_source(k, add) calls add(s) for each source s of k.
  template <class F>
  RowMap(int64_t from_length, int64_t to_length, F&& for_each_source)
      : from_length_(from_length), to_length_(to_length) {
    std::vector<Link> links;
    for (int64_t start = 0; start < to_length; start += kLanes<V>) {
      links.clear();
      for (int lane = 0; lane < lesser(to_length - start, kLanes<V>); ++lane) {
        for_each_source(start + lane, [&](int64_t source) { links.push_back({source, lane}); });
      }
      add_vector(links);
    }
  }

  // Maps `Rows` rows at once.
  template <int Rows>
  void apply(const Acc* from, int64_t from_stride, Acc* to, int64_t to_stride) const {
    const Prefix<V> window(greater(from_length_, 1));
    const Shuffle* step = shuffles_.data();
    const int64_t* count = counts_.data();
    for_each_vector<V>(to_length_, [&](int64_t start, auto lanes) GRADOPS_INLINE_LAMBDA {
      V sum[Rows] = {};
      for (const Shuffle* end = step + *count++; step != end; ++step) {
        unroll<Rows>([&](auto r) GRADOPS_INLINE_LAMBDA {
          sum[r] += shuffle(window.load(from + r * from_stride + step->start), step->index);
        });
      }
      unroll<Rows>([&](auto r)
                       GRADOPS_INLINE_LAMBDA { lanes.store(to + r * to_stride + start, sum[r]); });
    });
  }

 private:
  struct Link {
    int64_t source;
    int lane;
  };

  struct Shuffle {
    Indices<V> index;
    int64_t start;
  };

  // Greedily covers one vector's links with shuffles, each of which feeds a lane at most once.
  void add_vector(std::vector<Link>& links) {
    constexpr int kCovered = -1;
    std::sort(links.begin(), links.end(), [](Link a, Link b) { return a.source < b.source; });
    const size_t before = shuffles_.size();
    for (auto first = links.begin(); first != links.end(); ++first) {
      if (first->lane == kCovered) continue;
      Shuffle step{Indices<V>{} - 1, lesser(first->source, greater(from_length_ - kLanes<V>, 0))};
      for (auto link = first; link != links.end() && link->source < step.start + kLanes<V>; ++link) {
        if (link->lane == kCovered || step.index[link->lane] >= 0) continue;
        step.index[std::exchange(link->lane, kCovered)] = link->source - step.start;
      }
      shuffles_.push_back(step);
    }
    counts_.push_back(shuffles_.size() - before);
  }

  int64_t from_length_, to_length_;
  std::vector<Shuffle> shuffles_;
  std::vector<int64_t> counts_;  // Of shuffles, for each vector of the result.
};

}  // namespace gradops::aggregation
