// Padding modes, by torch's names.
#pragma once

#include <gradops/core/padding.h>
#include <gradops/torch/check.h>

#include <string>

namespace gradops {

inline PadMode parse_pad_mode(const std::string& mode, const char* name) {
  if (mode == "zeros") return PadMode::kZeros;
  if (mode == "reflect") return PadMode::kReflect;
  if (mode == "replicate") return PadMode::kReplicate;
  if (mode == "circular") return PadMode::kCircular;
  fail(name, " must be zeros, reflect, replicate or circular, but is '", mode, "'");
}

}  // namespace gradops
