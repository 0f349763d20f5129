// Scratch for CUDA kernels, from the caller's allocator.
#pragma once

#include <cstdint>
#include <functional>

namespace gradops {

// Returns device memory of that many bytes, which lasts for the op. It may be called once.
using Workspace = std::function<void*(int64_t)>;

}  // namespace gradops
