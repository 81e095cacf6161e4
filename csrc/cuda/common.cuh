// Helpers that the CUDA kernels share.
#pragma once

#include "../maths.h"
#include "backend.h"
#include "ptx.cuh"

#define CFA_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define CFA_UNROLL _Pragma("unroll")
#define CFA_ROLLED _Pragma("unroll 1")
#else
#define CFA_UNROLL
#define CFA_ROLLED
#endif

namespace cfa {

constexpr int kThreads = 256;  // per block, for the kernels that are not matrix products

CFA_DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Launches at least `count` threads.
template <class... Args>
void launch_threads(void (*kernel)(Args...), int64_t count, Stream stream, Args... args) {
  ptx::launch(kernel, ceil_div<int64_t>(count, kThreads), kThreads, 0, stream, args...);
}

// Every lane gets the sum over its group of Width neighbours. The whole warp must call it.
template <int Width, class T>
CFA_DEVICE T group_sum(T value) {
  CFA_UNROLL for (int mask = 1; mask < Width; mask *= 2) value += ptx::shuffle_xor(value, mask);
  return value;
}

}  // namespace cfa
