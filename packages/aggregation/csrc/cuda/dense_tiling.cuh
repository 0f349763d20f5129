// How the kernels for dense windows divide their work. A block takes a tile of pixels in one or
// more groups. A thread takes one pixel of one group, and its channels a chunk at a time.
#pragma once

#include <gradops/cuda/divisor.cuh>
#include <gradops/cuda/launch.cuh>
#include <gradops/cuda/packed.cuh>

#include "../params.h"

namespace gradops::aggregation {

using namespace cuda;

inline constexpr int kChunkChannels = 8;

template <class T>
using Chunk = Packed<T, kChunkChannels>;

// The input or the output, with its channels indexed by group.
struct GroupedFeatures {
  View<5> view;  // (N, G, C / G, H, W)
  // Whether a pixel's groups lie close together, as in channels_last with modulo sharing.
  bool interleaves_groups;
  // Whether every chunk is whole, adjacent and aligned, and so can move in 16-byte vectors.
  bool has_packed_chunks;

  GroupedFeatures(const AggregationParams& p, const View<6>& features) {
    const int64_t* const stride = features.stride;
    view = {features.data,
            features.dtype,
            {p.batch(), p.groups(), p.group_size(), features.size[4], features.size[5]},
            {stride[0], p.channel(1, 0) * stride[3], p.channel_step() * stride[3], stride[4],
             stride[5]}};
    interleaves_groups = p.groups() > 1 && view.stride[1] < lesser(view.stride[4], kChunkChannels);
    has_packed_chunks = view.stride[2] == 1 && view.size[2] % kChunkChannels == 0 &&
                        reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
    for (const int dim : {0, 1, 3, 4}) {
      if (view.size[dim] > 1 && view.stride[dim] * size_of(view.dtype) % 16 != 0) {
        has_packed_chunks = false;
      }
    }
  }
};

struct DenseTiling {
  // With no more rows than this, the patch of one group always fits shared memory.
  static constexpr int kMaxRows = 32;

  // The tiles cover this window's outputs, and a tile's patch holds the inputs that they read.
  Window2d window;
  Divisor<int> groups, columns, pixels;  // Of a tile.
  int rows;
  Divisor<int> patch_columns;
  int patch_cells;
  // Each group has a `plane` of cells in shared memory. It holds the patch, in rows of `pitch`, and
  // from `exchange` on a cell for each pixel, through which threads pass chunks to each other.
  int pitch, exchange, plane;
  // A block's index counts, from the fastest: the parts that split a group's chunks, the tiles of
  // a map, the sets of groups, and the samples.
  Divisor<int> parts, across, down, group_sets;
  int64_t blocks;

  DenseTiling(const Window2d& window, const GroupedFeatures& source, const GroupedFeatures& tiled)
      : window(window) {
    const int64_t height = window.rows.output, width = window.columns.output;
    const int64_t all_groups = tiled.view.size[1];
    // A 32-byte sector holds 8 floats. Interleaved groups are taken 8 at a time so that a block
    // uses whole sectors of the features, and 8 columns so that it uses whole ones of the weights.
    const bool interleaves = source.interleaves_groups || tiled.interleaves_groups;
    const int64_t most_pixels = kThreads / (interleaves ? even_part(all_groups, 8) : 1);
    const int64_t most_columns = interleaves ? 8 : 64;
    columns = width <= most_columns ? width : round_up(even_part(width, most_columns), 8);
    rows = even_part(height, lesser(most_pixels / columns.value(), kMaxRows));
    pixels = rows * columns.value();

    patch_columns = window.columns.span(columns.value());
    patch_cells = window.rows.span(rows) * patch_columns.value();
    // Shared memory serves 8 vectors at once, if their indices differ modulo 8. This pitch makes
    // them differ where a warp wraps to the next row, and an odd plane where it runs across groups.
    pitch = columns.value() % 8 == 0 ? patch_columns.value() : columns.value() + 8;
    exchange = window.rows.span(rows) * pitch;
    plane = (exchange + pixels.value()) | 1;

    // Small tiles take more groups, to fill their blocks.
    const int64_t most_groups = kSharedBytes / (plane * kChunkChannels * size_of(tiled.view.dtype));
    groups = even_part(all_groups, lesser(kThreads / pixels.value(), most_groups));

    across = ceil_div(width, columns.value());
    down = ceil_div(height, rows);
    group_sets = ceil_div(all_groups, groups.value());
    blocks = tiled.view.size[0] * group_sets.value() * down.value() * across.value();
  }

  // Whether a block's index fits the 32 bits in which the kernels split it.
  bool is_launchable() const { return blocks <= INT32_MAX; }

  // Splits each group's chunks among several blocks, if the tiles alone would not fill a GPU.
  void split_chunks(int64_t group_size) {
    constexpr int64_t kEnoughTiles = 256;
    parts = lesser(ceil_div(group_size, kChunkChannels), ceil_div(kEnoughTiles, blocks));
    blocks *= parts.value();
  }

  template <class T>
  Launch launch_shape(Stream stream) const {
    const int64_t shared_bytes = groups.value() * plane * sizeof(Chunk<T>);
    return {blocks, groups.value() * pixels.value(), shared_bytes, stream};
  }
};

// Where a block's tile begins.
struct TileOrigin {
  int n, group, top, left, part;

  __device__ TileOrigin(const DenseTiling& tiling, int block) {
    part = tiling.parts.peel(block);
    left = tiling.across.peel(block) * tiling.columns.value();
    top = tiling.down.peel(block) * tiling.rows;
    group = tiling.group_sets.peel(block) * tiling.groups.value();
    n = block;
  }
};

// A thread's group and pixel within its tile. Threads compute with adjacent pixels in a warp, as
// the weights lie. To move features whose groups are interleaved, they take adjacent groups.
struct TileCoord {
  int group, pixel, row, column;

  __device__ explicit TileCoord(const DenseTiling& tiling, bool groups_first = false) {
    int rest = threadIdx.x;
    const int fastest = groups_first ? tiling.groups.peel(rest) : tiling.pixels.peel(rest);
    group = groups_first ? fastest : rest;
    pixel = groups_first ? rest : fastest;
    row = pixel;
    column = tiling.columns.peel(row);
  }
};

// The same in the whole tensor. A tile may overhang the map, or the last group.
struct MapCoord {
  int n, group, h, w;
  bool exists;

  __device__ MapCoord(const TileOrigin& origin, const TileCoord& coord,
                      const GroupedFeatures& tiled)
      : n(origin.n),
        group(origin.group + coord.group),
        h(origin.top + coord.row),
        w(origin.left + coord.column),
        exists(group < tiled.view.size[1] && h < tiled.view.size[3] && w < tiled.view.size[4]) {}
};

inline bool has_dense_window(const AggregationParams& p) {
  const int k = p.window.rows.kernel;
  for (const Axis& axis : {p.window.rows, p.window.columns}) {
    if (axis.kernel != k || axis.stride != 1 || axis.dilation != 1 || axis.shifts) return false;
  }
  // A patch is addressed from its map's data, which a map that is all padding lacks.
  if (!p.input.numel() || !p.output.numel()) return false;
  const bool is_2d = p.depth.input == 1 && p.depth.padding == 0;
  // Channels are counted in 32 bits, and registers have no room for a window of doubles.
  const bool fits = p.input.size[3] <= kMaxSide && p.input.dtype != DType::kFloat64;
  return (k == 3 || k == 5 || k == 7) && is_2d && fits && p.phases() == 1 && !p.has_softmax();
}

// Calls f(T{}, W{}, Int<K>{}) with the types of the features and the weight, and the window's side.
template <class F>
void dispatch_dense(const AggregationParams& p, F&& f) {
  const auto with_types = [&](auto side) {
    dispatch_within<float>(p.input.dtype, [&]<class T>(T) {
      p.weight.dtype == p.input.dtype ? f(T{}, T{}, side) : f(T{}, float{}, side);
    });
  };
  const int k = p.window.rows.kernel;
  k == 3 ? with_types(Int<3>{}) : k == 5 ? with_types(Int<5>{}) : with_types(Int<7>{});
}

}  // namespace gradops::aggregation
