// An `assert` that release builds keep. It is how a kernel reports bad index data, which the host
// could not check without a synchronisation.
#pragma once

#include <cuda_runtime.h>

#undef NDEBUG
#include <cassert>
