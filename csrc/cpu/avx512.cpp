#include "backend.h"

#ifdef __x86_64__
CFA_TARGET_BEGIN("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
namespace cfa::cpu::avx512 {

constexpr int kVectorBytes = 64, kVectors = 4;
#define CFA_DOT_PAIRS(sum, a, b) \
  _mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(__m512i(a), __m512i(b)))
#include "kernels.h"

}  // namespace cfa::cpu::avx512
CFA_TARGET_END
#endif
