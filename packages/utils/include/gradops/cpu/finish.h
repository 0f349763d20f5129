// What a product does to its sums before they leave the registers.
#pragma once

namespace gradops::cpu {

// result = relu(sum + bias + residual). Either pointer may be null.
struct Finish {
  const void* bias = nullptr;      // One row.
  const void* residual = nullptr;  // Laid out like the result, which it may be.
  bool relu = false;
};

}  // namespace gradops::cpu
