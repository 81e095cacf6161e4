// Streams packed weights through a ring of shared-memory stages that all warps of a block read.
#pragma once

#include "common.cuh"

namespace cfa {

// A stage is 27 units of 512 bytes, each two B fragments as 16 bytes a lane, then float biases.
constexpr int kUnitBytes = 512, kBiasUnit = 27, kStageBytes = (kBiasUnit + 1) * kUnitBytes;
constexpr int kFeatureStages = 2 + 16 + 16;  // the three convolutions, in halves of 64 outputs
constexpr int kProductStages = 6, kPositionStages = kProductStages + paper::kColours;

struct Stage {
  const char* bytes;

  // Calls use(index, fragment) for Count fragments, from unit First on.
  template <int First, int Count, class Use>
  CFA_DEVICE void each_fragment(Use use) const {
    CFA_UNROLL for (int i = 0; i < Count; i += 2) {
      const uint4 two =
          ptx::load_shared<uint4>(bytes + (First + i / 2) * kUnitBytes + threadIdx.x % 32 * 16);
      use(i, uint2{two.x, two.y});
      if (i + 1 < Count) use(i + 1, uint2{two.z, two.w});
    }
  }

  // The biases of this lane's two columns in a tile of eight outputs.
  CFA_DEVICE float2 bias(int tile) const {
    return ptx::load_shared<float2>(bytes + kBiasUnit * kUnitBytes + tile * 32 +
                                    threadIdx.x % 4 * 8);
  }
};

// Yields the features' stages, then those of positions [first, end). The whole block must call.
template <int Stages, int Threads>
class WeightRing {
 public:
  CFA_DEVICE WeightRing(char* shared, const void* weights, int first, int end)
      : shared_(shared),
        weights_(static_cast<const char*>(weights)),
        jump_(kFeatureStages + first * kPositionStages),
        end_(kFeatureStages + end * kPositionStages) {
    ptx::sync_block();  // a slower warp may still be reading the previous ring
    CFA_UNROLL for (int slot = 0; slot < Stages - 1; ++slot) fetch(slot);
  }

  // The stage stays valid until the next call.
  CFA_DEVICE Stage next() {
    ptx::wait_copies<Stages - 2>();
    ptx::sync_block();  // everyone's copies have landed, and everyone is done with the last stage
    fetch(slot_);
    slot_ = slot_ + 1 == Stages ? 0 : slot_ + 1;
    return {shared_ + slot_ * kStageBytes};
  }

 private:
  CFA_DEVICE void fetch(int slot) {
    if (source_ < end_) {
      CFA_UNROLL for (int start = 0; start < kStageBytes; start += 16 * Threads) {
        const int i = start + 16 * threadIdx.x;
        if (start + 16 * Threads <= kStageBytes || i < kStageBytes)
          ptx::copy_async_16(shared_ + slot * kStageBytes + i,
                             weights_ + source_ * kStageBytes + i);
      }
      source_ = source_ + 1 == kFeatureStages ? jump_ : source_ + 1;
    }
    ptx::commit_copies();  // an empty group keeps the count that next() waits on
  }

  char* const shared_;
  const char* const weights_;
  const int jump_, end_;
  int source_ = 0, slot_ = Stages - 1;
};

}  // namespace cfa
