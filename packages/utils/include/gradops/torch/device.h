// The only difference between the CPU and CUDA builds of an ops.cpp.
#pragma once

#include <gradops/core/base.h>
#include <gradops/torch/check.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

namespace gradops {

#ifdef USE_CUDA

#define GRADOPS_LIBRARY_IMPL(ns, library) STABLE_TORCH_LIBRARY_IMPL(ns, CUDA, library)

// Runs kernel(params, stream) on the tensor's device and torch's current stream there.
template <class Params>
void run(void (*kernel)(const Params&, Stream), const Params& params,
         const torch::stable::Tensor& tensor) {
  const auto device = tensor.get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(device);
  Stream stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  kernel(params, stream);
}

#else

#define GRADOPS_LIBRARY_IMPL(ns, library) STABLE_TORCH_LIBRARY_IMPL(ns, CPU, library)

template <class Params>
void run(void (*kernel)(const Params&, Stream), const Params& params,
         const torch::stable::Tensor&) {
  kernel(params, nullptr);
}

#endif

}  // namespace gradops
