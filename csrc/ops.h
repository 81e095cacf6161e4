// The dispatcher ops: argument checks and allocation, through libtorch's stable ABI.
// Each back end's module instantiates this with a Device, which makes a tensor's device current
// and launches kernels on its stream, and may prepare freshly allocated memory.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "maths.h"

// STD_TORCH_CHECK would put a source location before the message.
#define CFA_REQUIRE(condition, message) \
  if (!(condition)) throw std::invalid_argument(message)

namespace cfa {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

template <class Device>
struct Ops {
  static Sizes sizes(const Tensor& t) {
    return t.dim() ? Sizes(t.sizes().begin(), t.sizes().end()) : Sizes();
  }

  static std::string describe(const Tensor& t) {
    std::string text;
    for (int64_t size : sizes(t)) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "(" + text + ")";
  }

  // `t` made contiguous, once it is known to be on `first`'s device and of the right type.
  static Tensor checked(const Tensor& t, const Tensor& first, std::optional<ScalarType> type = {}) {
    CFA_REQUIRE(t.device() == first.device(), "all tensors must be on one device");
    CFA_REQUIRE(t.scalar_type() == type.value_or(first.scalar_type()),
                "a tensor has the wrong dtype");
    return t.is_contiguous() ? t : torch::stable::contiguous(t);
  }

  // An output that the caller does not want is empty.
  static Tensor allocate(const Tensor& like, const Sizes& shape, bool wanted = true) {
    Tensor fresh = torch::stable::new_empty(like, wanted ? shape : Sizes{0});
    Device::prepare(fresh);
    return fresh;
  }

  template <class T>
  static T* data(const Tensor& t) {
    return t.numel() ? static_cast<T*>(t.data_ptr()) : nullptr;
  }

  template <class Body>
  static void dispatch(const Tensor& t, Body body) {
    const Device device(t);
    if (t.scalar_type() == ScalarType::Float) return body(float(), device);
    CFA_REQUIRE(t.scalar_type() == ScalarType::Double, "expected float32 or float64 tensors");
    body(double(), device);
  }

  static MosaicShape mosaic_shape(const Tensor& x, const Tensor& logits, double alpha) {
    CFA_REQUIRE(x.dim() == 4 && logits.dim() == 3 && logits.numel() && x.size(1) == logits.size(0),
                "mosaic_sample takes x (N, C, H, W) and non-empty logits (C, Ph, Pw), not " +
                    describe(x) + " and " + describe(logits));
    CFA_REQUIRE(alpha >= 0, "alpha must be zero or more");
    return {x.size(0), x.size(1), x.size(2), x.size(3), logits.size(1), logits.size(2)};
  }

  static Tensor mosaic_sample(Tensor x, Tensor logits, double alpha) {
    const MosaicShape s = mosaic_shape(x, logits, alpha);
    x = checked(x, x), logits = checked(logits, x);
    Tensor out = allocate(x, {s.batch, 1, s.height, s.width});
    Tensor selection = allocate(x, sizes(logits));
    dispatch(x, [&]<class T>(T, const Device& device) {
      if (!x.numel()) return;
      device.run(MosaicForward<T>{s, alpha, data<T>(x), data<T>(logits), data<T>(selection),
                                  data<T>(out)});
    });
    return out;
  }

  static std::tuple<Tensor, Tensor> mosaic_sample_backward(Tensor grad, Tensor x, Tensor logits,
                                                           double alpha, bool want_x,
                                                           bool want_logits) {
    const MosaicShape s = mosaic_shape(x, logits, alpha);
    CFA_REQUIRE(sizes(grad) == (Sizes{s.batch, 1, s.height, s.width}), "grad has the wrong shape");
    grad = checked(grad, x), x = checked(x, x), logits = checked(logits, x);
    Tensor grad_x = allocate(x, sizes(x), want_x);
    Tensor grad_logits = allocate(x, sizes(logits), want_logits);
    dispatch(x, [&]<class T>(T, const Device& device) {
      if (!x.numel()) return void(torch::stable::zero_(grad_logits));
      const int64_t parts = mosaic_parts(s);
      Tensor selection = allocate(x, sizes(logits));
      Tensor partial = allocate(x, {parts, s.channels, band_size(s)}, want_logits);
      device.run(MosaicBackward<T>{s, alpha, data<T>(grad), data<T>(x), data<T>(logits),
                                   data<T>(selection), parts, data<T>(partial), data<T>(grad_x),
                                   data<T>(grad_logits)});
    });
    return {grad_x, grad_logits};
  }

  struct Layer {
    int64_t rows = 1, inputs, outputs;
    Sizes out_sizes;
    Map before, after;

    Layer(const Tensor& x, const Tensor& weight, bool log, const std::string& activation) {
      CFA_REQUIRE(
          x.dim() >= 1 && weight.dim() == 2 && x.size(x.dim() - 1) == weight.size(1),
          "expected x (..., I) and weight (O, I), not " + describe(x) + " and " + describe(weight));
      CFA_REQUIRE(activation == "none" || activation == "relu" || activation == "exp",
                  "activation must be none, relu or exp");
      outputs = weight.size(0), inputs = weight.size(1);
      for (int64_t d = 0; d + 1 < x.dim(); ++d) rows *= x.size(d);
      out_sizes = sizes(x);
      out_sizes.back() = outputs;
      before = log ? Map::kLog : Map::kNone;
      after = activation == "relu" ? Map::kRelu : activation == "exp" ? Map::kExp : Map::kNone;
    }
  };

  template <class T>
  static void multiply(const Product<T>& product, const Device& device) {
    if (product.out) device.run(product);
  }

  static Tensor dense(Tensor x, Tensor weight, std::optional<Tensor> bias,
                      std::optional<double> log_offset, std::string activation, bool tf32) {
    const Layer l(x, weight, log_offset.has_value(), activation);
    CFA_REQUIRE(!bias || sizes(*bias) == Sizes{l.outputs}, "bias must have one value per output");
    x = checked(x, x), weight = checked(weight, x);
    if (bias) bias = checked(*bias, x);
    Tensor out = allocate(x, l.out_sizes);
    dispatch(x, [&]<class T>(T, const Device& device) {
      const Mapping<T> before{l.before, nullptr, T(log_offset.value_or(0))};
      multiply<T>({l.rows,
                   l.outputs,
                   l.inputs,
                   {data<T>(x), l.inputs, 1, before},
                   {data<T>(weight), l.inputs, 1, {}},
                   bias ? data<T>(*bias) : nullptr,
                   {l.after},
                   data<T>(out),
                   tf32},
                  device);
    });
    return out;
  }

  static std::tuple<Tensor, Tensor, Tensor> dense_backward(
      Tensor grad, Tensor x, Tensor weight, Tensor out, std::optional<double> log_offset,
      std::string activation, bool tf32, bool want_x, bool want_weight, bool want_bias) {
    const Layer l(x, weight, log_offset.has_value(), activation);
    CFA_REQUIRE(sizes(grad) == l.out_sizes && sizes(out) == l.out_sizes,
                "grad and out must have the output's shape");
    grad = checked(grad, x), x = checked(x, x), weight = checked(weight, x), out = checked(out, x);
    Tensor grad_x = allocate(x, sizes(x), want_x);
    Tensor grad_weight = allocate(x, sizes(weight), want_weight);
    Tensor grad_bias = allocate(x, {l.outputs}, want_bias);
    dispatch(x, [&]<class T>(T, const Device& device) {
      const T offset = T(log_offset.value_or(0));
      const Mapping<T> through_activation{l.after == Map::kRelu  ? Map::kReluGrad
                                          : l.after == Map::kExp ? Map::kExpGrad
                                                                 : Map::kNone,
                                          data<T>(out)};
      const Mapping<T> through_log{log_offset ? Map::kLogGrad : Map::kNone, data<T>(x), offset};
      const Operand<T> by_row{data<T>(grad), l.outputs, 1, through_activation};
      const Operand<T> by_output{data<T>(grad), 1, l.outputs, through_activation};
      multiply<T>({l.rows,
                   l.inputs,
                   l.outputs,
                   by_row,
                   {data<T>(weight), 1, l.inputs, {}},
                   nullptr,
                   through_log,
                   data<T>(grad_x),
                   tf32},
                  device);
      multiply<T>({l.outputs,
                   l.inputs,
                   l.rows,
                   by_output,
                   {data<T>(x), 1, l.inputs, {l.before, nullptr, offset}},
                   nullptr,
                   {},
                   data<T>(grad_weight),
                   tf32},
                  device);
      if (!want_bias) return;
      const Tensor ones = torch::stable::fill_(allocate(x, {l.rows}), 1);
      multiply<T>({1,
                   l.outputs,
                   l.rows,
                   {data<T>(ones), l.rows, 1, {}},
                   by_output,
                   nullptr,
                   {},
                   data<T>(grad_bias),
                   tf32},
                  device);
    });
    return {grad_x, grad_weight, grad_bias};
  }

  static Sizes gated_sizes(const Tensor& proposals, const Tensor& gates) {
    Sizes shape = sizes(proposals);
    CFA_REQUIRE(!shape.empty() && shape.back() > 0 && shape == sizes(gates),
                "proposals and gates must share a shape (..., K) with K > 0, not " +
                    describe(proposals) + " and " + describe(gates));
    shape.pop_back();
    return shape;
  }

  template <class T>
  static GateSum<T> gated(const Tensor& proposals, const Tensor& gates, bool normalise, T* out) {
    const int64_t count = gates.size(gates.dim() - 1);
    return {gates.numel() / count, count, normalise, data<T>(proposals), data<T>(gates), out};
  }

  static Tensor gate_sum(Tensor proposals, Tensor gates, bool normalise) {
    Tensor out = allocate(gates, gated_sizes(proposals, gates));
    proposals = checked(proposals, gates), gates = checked(gates, gates);
    dispatch(gates, [&]<class T>(T, const Device& device) {
      if (out.numel()) device.run(gated(proposals, gates, normalise, data<T>(out)));
    });
    return out;
  }

  static std::tuple<Tensor, Tensor> gate_sum_backward(Tensor grad, Tensor proposals, Tensor gates,
                                                      bool normalise) {
    CFA_REQUIRE(sizes(grad) == gated_sizes(proposals, gates), "grad has the wrong shape");
    grad = checked(grad, gates), proposals = checked(proposals, gates);
    gates = checked(gates, gates);
    Tensor grad_proposals = allocate(gates, sizes(gates));
    Tensor grad_gates = allocate(gates, sizes(gates));
    dispatch(gates, [&]<class T>(T, const Device& device) {
      if (!grad.numel()) return;
      device.run(GateSumBackward<T>{gated<T>(proposals, gates, normalise, nullptr), data<T>(grad),
                                    data<T>(grad_proposals), data<T>(grad_gates)});
    });
    return {grad_proposals, grad_gates};
  }

  static std::tuple<Tensor, Tensor> cut_patches(Tensor pixels, Tensor images, Tensor filters,
                                                Tensor step, int64_t seed, Sizes shape,
                                                double noise_low, double noise_high, double jitter,
                                                double shot) {
    CFA_REQUIRE(images.dim() == 2 && images.size(0) > 0 && images.size(1) == 3 &&
                    filters.dim() == 2 && filters.numel() && step.numel() == 1,
                "expected images (count, 3), filters (F, C) and one step");
    CFA_REQUIRE(shape.size() == 3 && *std::min_element(shape.begin(), shape.end()) > 0,
                "shape must be a positive batch, height and width");
    pixels = checked(pixels, pixels, ScalarType::UInt16);
    images = checked(images, pixels, ScalarType::Long);
    filters = checked(filters, pixels, ScalarType::Float);
    step = checked(step, pixels, ScalarType::Long);
    Tensor scene = allocate(filters, {shape[0], filters.size(1), shape[1], shape[2]});
    Tensor light = allocate(filters, {shape[0], filters.size(0), shape[1], shape[2]});
    const Device device(pixels);
    device.run(Patches{shape[0], shape[1], shape[2], filters.size(1), filters.size(0),
                       images.size(0), pixels.numel(), data<uint16_t>(pixels),
                       data<int64_t>(images), data<float>(filters), data<int64_t>(step),
                       uint32_t(seed ^ seed >> 32), float(noise_low), float(noise_high),
                       float(jitter), float(shot), data<float>(scene), data<float>(light)});
    return {scene, light};
  }

  static std::pair<Axis, Axis> frame_axes(const Tensor& mosaic, const Sizes& period,
                                          const Sizes& shift, const Sizes& block) {
    CFA_REQUIRE(mosaic.dim() == 4 && mosaic.size(1) == 1 && period.size() == 2 && shift.size() == 2,
                "expected a mosaic (N, 1, H, W), two periods and two shifts");
    const auto axis = [&](int i) {
      const int64_t size = mosaic.size(2 + i);
      CFA_REQUIRE(
          period[i] > 0 && block[i] % period[i] == 0 && shift[i] >= 0 && shift[i] < period[i],
          "each period must divide the block and exceed its shift");
      CFA_REQUIRE(size >= period[i] && size < (1 << 30),
                  "each side must be from one period to 2^30");
      return Axis{int(size), int(period[i]), int(shift[i]), int(block[i])};
    };
    return {axis(0), axis(1)};
  }

  static void check_packed(const Tensor& weights, int64_t bytes) {
    CFA_REQUIRE(bytes && weights.numel() == bytes &&
                    reinterpret_cast<uintptr_t>(weights.data_ptr()) % 16 == 0,
                "the weights are not packed for this device, shape and precision");
  }

  static Tensor reconstruct(Tensor mosaic, Tensor weights, Sizes period, Sizes shift, double scale,
                            double offset, bool normalise, bool fast, int64_t candidate,
                            Sizes sizes) {
    CFA_REQUIRE(offset > 0, "the log's offset must be positive");
    CFA_REQUIRE(sizes.size() == 4 && std::ranges::min(sizes) > 0 && std::ranges::max(sizes) <= 1024,
                "expected a block's two sides, the outputs and the proposals, each up to 1024");
    const paper::Shape shape{int(sizes[0]), int(sizes[1]), int(sizes[2]), int(sizes[3])};
    const auto [y, x] = frame_axes(mosaic, period, shift, sizes);
    mosaic = checked(mosaic, mosaic, ScalarType::Float);
    weights = checked(weights, mosaic, ScalarType::Byte);
    const Device device(mosaic);
    check_packed(weights, packed_bytes(fast, shape));
    Tensor out = allocate(mosaic, {mosaic.size(0), shape.outputs, y.size, x.size});
    if (out.numel())
      device.run(Reconstruct{mosaic.size(0), y, x, shape, float(scale), float(offset), normalise,
                             fast, int(candidate), data<float>(mosaic), weights.data_ptr(),
                             data<float>(out)});
    return out;
  }

  // The schemas are in cfa_ext/ops.py.
  template <class Library>
  static void implement(Library& library) {
    library.impl("mosaic_sample", TORCH_BOX(&mosaic_sample));
    library.impl("mosaic_sample_backward", TORCH_BOX(&mosaic_sample_backward));
    library.impl("dense", TORCH_BOX(&dense));
    library.impl("dense_backward", TORCH_BOX(&dense_backward));
    library.impl("gate_sum", TORCH_BOX(&gate_sum));
    library.impl("gate_sum_backward", TORCH_BOX(&gate_sum_backward));
    library.impl("cut_patches", TORCH_BOX(&cut_patches));
    library.impl("reconstruct", TORCH_BOX(&reconstruct));
  }
};

}  // namespace cfa
