// A block's threads, as a grid of channels, columns and rows.
#pragma once

#include <gradops/cuda/launch.cuh>

namespace gradops::convgrad {

inline constexpr int kThreads = 256;

// While one block waits for its patch, another can multiply. float64 needs the registers of both.
template <class T>
inline constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : 2;

struct Seat {
  int lane, column, row;
};

// A lane is a channel. Adjacent threads follow the tensor's memory: if it is `interleaved`, as
// channels-last ones are, they take adjacent lanes, and otherwise adjacent columns.
struct Crew {
  int lanes, columns, rows;
  bool interleaved;

  GRADOPS_INLINE int size() const { return lanes * columns * rows; }

  // Threads past the crew's size are given a row past its last.
  __device__ __forceinline__ Seat seat() const {
    const int thread = threadIdx.x;
    if (interleaved) return {thread % lanes, thread / lanes % columns, thread / lanes / columns};
    if (thread >= size()) return {0, 0, rows};
    return {thread / columns / rows, thread % columns, thread / columns % rows};
  }

  __device__ __forceinline__ int thread_at(Seat seat) const {
    return interleaved ? (seat.row * columns + seat.column) * lanes + seat.lane
                       : (seat.lane * rows + seat.row) * columns + seat.column;
  }
};

// The lanes that an interleaved tensor needs to fill memory's 32-byte sectors, whatever its dtype.
inline constexpr int kSectorLanes = 16;

// As many of the threads as can be put to work on `lanes` planes of that many columns.
inline Crew crew_for(int lanes, int64_t columns, bool interleaved) {
  const int across = lesser(columns, kThreads / lanes);
  return {lanes, across, kThreads / (lanes * across), interleaved};
}

}  // namespace gradops::convgrad
