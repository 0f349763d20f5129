// cpu/runtime.h on torch's thread pool and allocator.
#include <gradops/cpu/runtime.h>
#include <torch/csrc/stable/ops.h>

namespace gradops::cpu {

int64_t thread_count() { return torch::stable::get_num_threads(); }

void run_workers(int64_t workers, const std::function<void(int64_t)>& work) {
  if (workers == 1) return work(0);
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(worker);
  });
}

std::shared_ptr<void> allocate(int64_t workers, int64_t bytes) {
  // Floats, because torch's deterministic mode fills those with NaN, which exposes a stray read.
  const auto owner = std::make_shared<torch::stable::Tensor>(
      torch::stable::empty({workers, ceil_div(bytes, 4)}, torch::headeronly::ScalarType::Float));
  return {owner, owner->mutable_data_ptr()};
}

}  // namespace gradops::cpu
