#include "backend.h"

#ifdef __x86_64__
CFA_TARGET_BEGIN("avx2,fma")
namespace cfa::cpu::avx2 {

constexpr int kVectorBytes = 32, kVectors = 2;
#define CFA_DOT_PAIRS(sum, a, b) \
  _mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b)))
#include "kernels.h"

}  // namespace cfa::cpu::avx2
CFA_TARGET_END
#endif
