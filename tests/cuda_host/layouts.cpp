// Compares the shim's lane layouts with CuTe's, so that it cannot share a mistake with a kernel.
#include <cstdio>
#include <cute/tensor.hpp>

namespace machine {
int2 f16_a(int, int), f16_b(int, int), tf32_a(int, int), tf32_b(int, int);
int2 accumulator(int, int), matrix_source(int, int);
}  // namespace machine

int compared = 0, wrong = 0;

void expect(bool same) { ++compared, wrong += !same; }

// CuTe numbers A as (m, k), B as (n, k) and C as (m, n), the first index fastest.
template <class Atom>
void compare(int2 (*a)(int, int), int2 (*b)(int, int)) {
  using Traits = cute::MMA_Traits<Atom>;
  const typename Traits::ALayout a_layout;
  const typename Traits::BLayout b_layout;
  const typename Traits::CLayout c_layout;
  for (int l = 0; l < 32; ++l) {
    for (int i = 0; i < cute::size<1>(a_layout); ++i)
      expect(a_layout(l, i) == a(l, i).x + 16 * a(l, i).y);
    for (int i = 0; i < cute::size<1>(b_layout); ++i)
      expect(b_layout(l, i) == b(l, i).y + 8 * b(l, i).x);
    for (int i = 0; i < 4; ++i)
      expect(c_layout(l, i) == machine::accumulator(l, i).x + 16 * machine::accumulator(l, i).y);
  }
}

int main() {
  compare<cute::SM80_16x8x16_F32F16F16F32_TN>(machine::f16_a, machine::f16_b);
  compare<cute::SM80_16x8x8_F32TF32TF32F32_TN>(machine::tf32_a, machine::tf32_b);
  using Load = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;  // these layouts count bits
  for (int l = 0; l < 32; ++l)
    for (int i = 0; i < 8; ++i) {
      const int2 source = machine::matrix_source(l, i);
      expect(Load::DstLayout()(l, 16 * i) == Load::SrcLayout()(source.x, 16 * source.y));
    }
  printf("%d compared, %d wrong\n", compared, wrong);
}
