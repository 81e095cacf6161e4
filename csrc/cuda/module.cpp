// The CUDA module: registers the ops on the tensor's device and its current stream.
#include <torch/csrc/stable/accelerator.h>

#include "../ops.h"
#include "bindings.h"

namespace cfa {
namespace {

struct Device {
  explicit Device(const Tensor& t) : guard(t.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(t.get_device_index(), &stream));
  }

  static void prepare(const Tensor&) {}

  template <class Params>
  void run(const Params& params) const {
    launch(params, stream);
  }

  torch::stable::accelerator::DeviceGuard guard;
  Stream stream = nullptr;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(cfa_ext, CUDA, library) { Ops<Device>::implement(library); }

PYBIND11_MODULE(_cfa_ext_cuda, module) { bind_queries(module); }

}  // namespace cfa
