// The type of an op's `str` argument. Before torch 2.14, unboxing a std::string leaks a copy of it.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace gradops {

struct Text : std::string {
  using std::string::string;
};

}  // namespace gradops

template <>
struct torch::stable::detail::ToImpl<gradops::Text> {
  static gradops::Text call(StableIValue value, auto... /* versions */) {
    const auto handle = torch::stable::detail::to<StringHandle>(value);
    const char* data;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    gradops::Text text(data, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};
