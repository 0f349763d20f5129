// A cuDNN handle belongs to one device, and to one thread at a time. Torch's are outside its stable
// ABI, so we keep our own.
#pragma once

#include <map>
#include <mutex>

#include "descriptors.h"

namespace gradops::rnn::cudnn {

// A thread keeps its handles until it ends, and then leaves them to the next. None is destroyed:
// at exit the driver may have gone first.
class Handles {
 public:
  ~Handles() {
    const std::lock_guard lock(spare().mutex);
    spare().handles.insert(own_.begin(), own_.end());
  }

  // The device must be the current one.
  static cudnnHandle_t on(int device, Stream stream) {
    static thread_local Handles handles;
    auto found = handles.own_.find(device);
    if (found == handles.own_.end()) found = handles.own_.emplace(device, obtain(device)).first;
    GRADOPS_CUDNN(cudnnSetStream, found->second, static_cast<cudaStream_t>(stream));
    return found->second;
  }

 private:
  struct Spare {
    std::mutex mutex;
    std::multimap<int, cudnnHandle_t> handles;
  };

  static Spare& spare() {
    static Spare* const shared = new Spare;  // Threads may outlive static objects.
    return *shared;
  }

  static cudnnHandle_t obtain(int device) {
    const std::lock_guard lock(spare().mutex);
    if (const auto left = spare().handles.extract(device)) return left.mapped();
    cudnnHandle_t handle = nullptr;
    GRADOPS_CUDNN(cudnnCreate, &handle);
    return handle;
  }

  std::map<int, cudnnHandle_t> own_;
};

}  // namespace gradops::rnn::cudnn
