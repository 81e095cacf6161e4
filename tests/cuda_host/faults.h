#pragma once

#include <vector>

namespace cfa {

enum class Fault {
  kNone,
  kNoBarrier,
  kNoWarpBarrier,
  kNoWait,
  kSharedBounds,
  kMisaligned,
  kDivergence,
  kLaunch,
  kBankConflict,
  kGlobalBounds,
};

std::vector<float> reverse_with(const std::vector<float>& in, Fault fault);

}  // namespace cfa
