#include "backend.h"

namespace cfa::cpu::portable {

// Without a 16-bit dot product, float32 is the fastest path.
constexpr int kVectorBytes = 16, kVectors = 2;
#include "kernels.h"

}  // namespace cfa::cpu::portable
