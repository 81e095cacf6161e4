// The CPU module: picks an instruction set and registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <bit>

#include "../ops.h"
#include "backend.h"

namespace cfa {
namespace {

struct InstructionSet {
  std::string name;
  const cpu::Kernels* kernels;
};

// Those that this processor runs, best first.
std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni"))
    sets.push_back({"avx512_vnni", &cpu::avx512_vnni::kKernels});
  if (avx512) sets.push_back({"avx512", &cpu::avx512::kKernels});
  if (avx2) sets.push_back({"avx2", &cpu::avx2::kKernels});
#endif
  sets.push_back({"portable", &cpu::portable::kKernels});
  return sets;
}

const std::vector<InstructionSet> kSupported = supported();
std::atomic<const InstructionSet*> active = &kSupported.front();

struct Host {
  explicit Host(const Tensor&) {}

  // Faulting in a large output 4 KB at a time can cost more than computing it.
  static void prepare([[maybe_unused]] const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kHuge = 2 << 20;
    const uintptr_t start = reinterpret_cast<uintptr_t>(fresh.data_ptr());
    const uintptr_t first = ceil_div(start, kHuge) * kHuge;
    const uintptr_t end = (start + fresh.numel() * fresh.element_size()) / kHuge * kHuge;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  }

  template <class Params>
  void run(const Params& params) const {
    std::get<void (*)(const Params&)>(active.load()->kernels->table)(params);
  }
};

using O = Ops<Host>;

Windows windows_of(const Tensor& x, int64_t outputs) {
  const auto fits = [](int64_t n) {
    return n > 0 && n <= Windows::kMaxChannels && n % conv::kPad == 0;
  };
  CFA_REQUIRE(x.dim() == 4 && fits(x.size(3)) && fits(outputs),
              "expected x (N, H, W, C), and channels in multiples of 16 up to 4096");
  return {x.size(0), x.size(1), x.size(2), x.size(3), outputs};
}

Tensor convolve(Tensor x, Tensor terms, Tensor bias) {
  const Windows w = windows_of(x, bias.numel());
  CFA_REQUIRE(O::sizes(terms) == (Sizes{Windows::kTerms, w.inputs, w.outputs}),
              "expected terms (36, inputs, outputs)");
  x = O::checked(x, x, ScalarType::Float), terms = O::checked(terms, x), bias = O::checked(bias, x);
  Tensor out = O::allocate(x, {w.batch, w.height, w.width, w.outputs});
  if (out.numel())
    Host(x).run(Convolve{w, O::data<float>(x), O::data<float>(terms), O::data<float>(bias),
                         O::data<float>(out)});
  return out;
}

// Of the terms. Each thread makes one partial sum.
Tensor convolve_gradient(Tensor x, Tensor grad) {
  const Windows w = windows_of(x, grad.dim() == 4 ? grad.size(3) : 0);
  CFA_REQUIRE(O::sizes(grad) == (Sizes{w.batch, w.height, w.width, w.outputs}),
              "grad must have the output's shape");
  x = O::checked(x, x, ScalarType::Float), grad = O::checked(grad, x);
  const int64_t parts = lesser(cpu::thread_count(), w.groups());
  Tensor partial = O::allocate(x, {parts, Windows::kTerms, w.inputs, w.outputs});
  if (!parts) return torch::stable::new_zeros(x, {Windows::kTerms, w.inputs, w.outputs});
  Host(x).run(
      ConvolveGradient{w, O::data<float>(x), O::data<float>(grad), parts, O::data<float>(partial)});
  return torch::stable::sum(partial, Sizes{0});
}

// `sizes` are a block's sides, then the outputs, channels and depth.
Tensor reconstruct_conv(Tensor mosaic, Tensor weights, Sizes period, Sizes shift, double scale,
                        Sizes sizes, bool fast) {
  const auto within = [&](int i, int64_t low, int64_t high) {
    return sizes[i] >= low && sizes[i] <= high;
  };
  CFA_REQUIRE(
      sizes.size() == 5 && within(0, 2, 32) && within(1, 2, 32) && sizes[0] % 2 == 0 &&
          sizes[1] % 2 == 0 && within(2, 1, 256) && within(3, 1, 1024) && within(4, 0, 64),
      "expected even block sides up to 32, and up to 256 outputs, 1024 channels, 64 blocks");
  const conv::Shape shape{int(sizes[0]), int(sizes[1]), int(sizes[2]), int(sizes[3]),
                          int(sizes[4])};
  const auto [y, x] = O::frame_axes(mosaic, period, shift, sizes);
  mosaic = O::checked(mosaic, mosaic, ScalarType::Float);
  weights = O::checked(weights, mosaic, ScalarType::Byte);
  O::check_packed(weights, packed_bytes(fast) ? 4 * shape.packed_size(fast) : 0);
  Tensor out = O::allocate(mosaic, {mosaic.size(0), shape.outputs, y.size, x.size});
  if (out.numel())
    Host(mosaic).run(ReconstructConv{mosaic.size(0), y, x, shape, float(scale), fast,
                                     O::data<float>(mosaic), O::data<float>(weights),
                                     O::data<float>(out)});
  return out;
}

}  // namespace

int64_t cpu::thread_count() { return torch::stable::get_num_threads(); }

void cpu::parallel(int64_t count, int64_t grain,
                   const std::function<void(int64_t, int64_t)>& body) {
  torch::stable::parallel_for(0, count, grain, body);
}

// Not one part per thread: the sum must not depend on the thread count.
int64_t mosaic_parts(const MosaicShape& s) {
  const uint64_t worthwhile = s.batch * bands(s) / (cpu::grain_for(band_size(s)) + 15);
  return std::bit_floor(std::clamp<uint64_t>(worthwhile, 1, 64));
}

int64_t packed_bytes(bool fast, const paper::Shape& shape) {
  const paper::Padded padded(shape);
  const bool runs = (!fast || active.load()->kernels->has_pairs) && padded.fits();
  return runs ? 4 * padded.packed_size(fast) : 0;
}

STABLE_TORCH_LIBRARY_IMPL(cfa_ext, CPU, library) {
  Ops<Host>::implement(library);
  library.impl("convolve", TORCH_BOX(&convolve));
  library.impl("convolve_gradient", TORCH_BOX(&convolve_gradient));
  library.impl("reconstruct_conv", TORCH_BOX(&reconstruct_conv));
}

PYBIND11_MODULE(_cfa_ext_cpu, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("cuda_build") = CFA_CUDA_BUILD;
#ifdef __x86_64__
  module.attr("has_bfloat16") = bool(__builtin_cpu_supports("avx512bf16"));
#else
  module.attr("has_bfloat16") = false;
#endif
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : kSupported) names.push_back(set.name);
    return names;
  });
  module.def("instruction_set", [] { return active.load()->name; });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const InstructionSet& set : kSupported)
      if (set.name == name) return active.store(&set);
    throw std::invalid_argument("this processor does not run " + name);
  });
  module.def("layout", [](bool fast) {
    return !packed_bytes(fast) ? "" : fast ? "int16" : "float32";
  });
}

}  // namespace cfa
