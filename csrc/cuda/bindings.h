// What Python may ask about the current device.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "backend.h"

namespace cfa {

inline void bind_queries(pybind11::module_& module) {
  using namespace pybind11::literals;
  module.def("layout", [](bool fast) { return packed_bytes(fast) ? "fragments" : ""; });
  module.def("candidates", [] {
    pybind11::list shapes;
    for (const Candidate& c : candidates())
      shapes.append(pybind11::dict("block_rows"_a = c.block_rows, "warps"_a = c.warps,
                                   "stages"_a = c.stages, "shared_bytes"_a = c.shared_bytes));
    return shapes;
  });
}

}  // namespace cfa
