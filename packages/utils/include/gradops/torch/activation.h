// Activations, by their names in Python.
#pragma once

#include <gradops/core/activation.h>
#include <gradops/torch/check.h>

#include <string>

namespace gradops {

inline Activation parse_activation(const std::string& name) {
  if (name == "none") return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  if (name == "relu6") return Activation::kRelu6;
  if (name == "leaky_relu") return Activation::kLeakyRelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "hardswish") return Activation::kHardswish;
  fail("there is no activation '", name, "'");
}

}  // namespace gradops
