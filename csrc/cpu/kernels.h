// Included inside each instruction set's namespace, after its vector primitives:
//   kVectorBytes    the width of a register
//   kVectors        how many registers wide the micro-kernel is
//   CFA_DOT_PAIRS   optional: adds to each int32 lane the dot product of two int16 pairs
#include "micro_kernel.h"

#include "gate_sum.h"
#include "layer.h"
#include "mosaic.h"
#include "patches.h"
#include "product.h"
#include "reconstruct.h"
#include "winograd.h"

#include "conv.h"
#include "convolve.h"

template <class... Params>
constexpr Table<Params...> fill(const Table<Params...>*) {
  return {static_cast<void (*)(const Params&)>(run)...};
}

constexpr Kernels kKernels = {fill(static_cast<const decltype(Kernels::table)*>(nullptr)),
                              kHasPairs};
