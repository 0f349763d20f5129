// Drops the padded channels, and applies the epilogue.
#include <gradops/core/relu.h>

#include "sheet.cuh"

namespace gradops::nhwc_conv {
namespace {

// Of a thread, in one block. With fewer, loading the scale and the bias would show.
constexpr int kPixelsPerThread = 8;

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 2)
    finish_pixels(const FinishParams p, const Sheet sheet, const int64_t blocks) {
  using Acc = Accumulator<T>;
  for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    int64_t band = block;
    const int64_t pack = sheet.pack(cuda::peel(band, sheet.strips()));
    if (pack >= sheet.packs) continue;
    const int64_t channel = pack * Width;
    const int64_t padded =
        channel + channel / p.channels.real * (p.channels.padded - p.channels.real);
    Acc scale[Width], bias[Width];
    load(scale, p.scale, channel, Acc(1));
    load(bias, p.bias, channel, Acc(0));

    const int64_t first = band * kPixelsPerThread * sheet.rows + sheet.row();
    const int64_t end = lesser(first + kPixelsPerThread * sheet.rows, sheet.pixels);
    for (int64_t index = first; index < end; index += kBatch<Width> * sheet.rows) {
      Pack<T, Width> sums[kBatch<Width>] = {}, residual[kBatch<Width>] = {};
#pragma unroll
      for (int j = 0; j < kBatch<Width>; ++j) {
        if (index + j * sheet.rows >= end) continue;
        const Pixel pixel = sheet.pixel(index + j * sheet.rows);
        sums[j] = at<T, Width>(p.sums, pixel, padded);
        if (p.residual.data) residual[j] = at<T, Width>(p.residual, pixel, channel);
      }
#pragma unroll
      for (int j = 0; j < kBatch<Width>; ++j) {
        if (index + j * sheet.rows >= end) continue;
        Pack<T, Width> y;
#pragma unroll
        for (int k = 0; k < Width; ++k) {
          const Acc value =
              scale[k] * widen(sums[j].values[k]) + bias[k] + widen(residual[j].values[k]);
          y.values[k] = narrow<T>(p.relu ? relu(value) : value);
        }
        packs_of<T, Width>(p.y)[(index + j * sheet.rows) * sheet.packs + pack] = y;
      }
    }
  }
}

}  // namespace

void finish(const FinishParams& p, Stream stream) {
  dispatch_packs(p.channels, {p.sums, p.residual, p.y}, [&]<class T, int Width>(T, Int<Width>) {
    const Sheet sheet = Sheet::of(p.y, p.y.size[3] / Width);
    const int64_t blocks = sheet.strips() * ceil_div(sheet.pixels, kPixelsPerThread * sheet.rows);
    cuda::launch(finish_pixels<T, Width>, {blocks, sheet.threads(), 0, stream}, p, sheet, blocks);
  });
}

}  // namespace gradops::nhwc_conv
