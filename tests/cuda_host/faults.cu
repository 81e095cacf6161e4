// One small kernel with faults that can be planted, to show that the shim finds each.
#include "../../csrc/cuda/common.cuh"
#include "faults.h"

namespace cfa {
namespace {

// Reverses 256 floats by way of shared memory, then swaps neighbours within each warp.
__global__ void reverse_kernel(const float* in, float* out, Fault fault) {
  float* staged = reinterpret_cast<float*>(ptx::shared_memory());
  const int t = threadIdx.x;
  if (t < 64) ptx::copy_async_16(staged + 4 * t, in + 4 * t + (fault == Fault::kMisaligned));
  ptx::commit_copies();
  if (fault != Fault::kNoWait) ptx::wait_copies<0>();
  if (fault != Fault::kNoBarrier) ptx::sync_block();
  const float value = ptx::load_shared<float>(staged + 255 - t);
  const int stride = fault == Fault::kBankConflict ? 2 : 1;
  float* own = staged + 256 + (fault == Fault::kSharedBounds ? 512 : 0);
  ptx::store_shared(own + t * stride, value);
  if (fault == Fault::kDivergence && t == 5) return;
  if (fault != Fault::kNoWarpBarrier) ptx::sync_warp();
  out[t + (fault == Fault::kGlobalBounds)] = ptx::load_shared<float>(own + (t ^ 1) * stride);
}

}  // namespace

std::vector<float> reverse_with(const std::vector<float>& in, Fault fault) {
  std::vector<float> out(256);
  const int threads = fault == Fault::kLaunch ? 2048 : 256;
  ptx::launch(reverse_kernel, 1, threads, 768 * sizeof(float), nullptr, in.data(), out.data(),
              fault);
  return out;
}

}  // namespace cfa
