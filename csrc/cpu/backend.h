// What joins the CPU module to the kernels, which are compiled once per instruction set.
// Every library header that they use is included here, before any target pragma, so that no
// shared inline function is compiled for a processor that the user may not have.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../sampling.h"
#include "shapes.h"

// A loop whose iterations are independent.
#define CFA_SIMD _Pragma("omp simd")
#define CFA_UNROLL _Pragma("GCC unroll 16")

#define CFA_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define CFA_TARGET_BEGIN(features) \
  CFA_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CFA_TARGET_END CFA_PRAGMA(clang attribute pop)
#else
#define CFA_TARGET_BEGIN(features) CFA_PRAGMA(GCC target(features))
#define CFA_TARGET_END
#endif

namespace cfa::cpu {

template <class... Params>
using Table = std::tuple<void (*)(const Params&)...>;

struct Kernels {
  Table<MosaicForward<float>, MosaicForward<double>, MosaicBackward<float>, MosaicBackward<double>,
        Product<float>, Product<double>, GateSum<float>, GateSum<double>, GateSumBackward<float>,
        GateSumBackward<double>, Patches, Reconstruct, ReconstructConv, Convolve, ConvolveGradient>
      table;
  bool has_pairs;
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}

// Both follow torch.set_num_threads. `body` gets a range of at least `grain` items.
int64_t thread_count();
void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// A grain that gives a thread enough elements to repay waking it.
inline int64_t grain_for(int64_t elements_per_item) { return 1 + 32768 / elements_per_item; }

}  // namespace cfa::cpu
