// Takes the CPU module's place, so that ops on CPU tensors run the CUDA kernels on the shim.
#include "../../csrc/cuda/bindings.h"
#include "../../csrc/ops.h"
#include "faults.h"
#include "shim.h"

namespace cfa {
namespace {

struct Emulated {
  explicit Emulated(const Tensor&) {}

  // An output that a kernel fails to write stays NaN.
  static void prepare(const Tensor& fresh) {
    if (fresh.numel()) memset(fresh.data_ptr(), 0xff, fresh.numel() * fresh.element_size());
  }

  template <class Params>
  void run(const Params& params) const {
    launch(params, nullptr);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(cfa_ext, CPU, library) { Ops<Emulated>::implement(library); }

PYBIND11_MODULE(_cfa_ext_cpu, module) {
  using namespace pybind11::literals;
  bind_queries(module);
  module.def(
      "configure",
      [](int multiprocessors, int shared_bytes, bool ampere, bool reverse) {
        machine::config = {multiprocessors, shared_bytes, ampere, reverse};
      },
      "multiprocessors"_a = 3, "shared_bytes"_a = 227 * 1024, "ampere"_a = true,
      "reverse"_a = false);
  module.def("take_counts", [] {
    const machine::Counts c = std::exchange(machine::counts, {});
    return pybind11::dict("mma"_a = c.mma, "shared_passes"_a = c.shared_passes,
                          "bank_conflicts"_a = c.bank_conflicts, "copied_bytes"_a = c.copied_bytes,
                          "barriers"_a = c.barriers);
  });
  module.def("reverse_with", [](const std::vector<float>& in, int fault) {
    return reverse_with(in, Fault(fault));
  });
}

}  // namespace cfa
