// Sizes and arguments that are particular to the CPU's kernels.
#pragma once

#include "../maths.h"

namespace cfa {
namespace paper {

constexpr int kMaxSide = 16, kMaxValues = 1032;

struct Padded {
  Shape shape;
  int positions, depth, values;  // a block's pixels; as a layer's inputs; a pixel's proposals

  explicit Padded(const Shape& s)
      : shape(s),
        positions(s.block_height * s.block_width),
        depth(round_up(positions, 2)),
        values(round_up(s.outputs * s.proposals, 12)) {}

  bool fits() const {
    return greater(shape.block_height, shape.block_width) <= kMaxSide && values <= kMaxValues;
  }

  // These count 32-bit words, as cfa_ext/decoders/packing.py lays them out.
  int64_t position_size(bool fast) const {
    return int64_t(values) * ((16 * depth + kFeatures) / (1 + fast) + 4);
  }
  int64_t packed_size(bool fast) const {
    return kFeatures * (depth + 8 * kFeatures / (1 + fast) + 6) +
           values * (values / (1 + fast) + 2) + positions * position_size(fast);
  }
};

}  // namespace paper

namespace conv {

constexpr int kTerms = 24;             // of Winograd's transform
constexpr int kPanel = 48, kPad = 16;  // channel counts are padded to multiples of kPad

struct Shape {
  int block_height, block_width, outputs, channels, depth;

  int pixels() const { return block_height * block_width; }
  int estimates() const { return round_up(outputs * pixels(), kPad); }
  int table_size() const { return round_up(outputs * (3 * pixels() + outputs) + 1, kPad); }
  int layers() const { return 2 * depth + 2; }  // stem, blocks of two, head
  int inputs(int layer) const {
    return round_up(layer == 0 ? 16 * outputs : layer < layers() ? channels : 4 * outputs, kPad);
  }

  // 32-bit words, as cfa_ext/decoders/packing.py lays them out.
  int64_t packed_size(bool fast) const {
    int64_t size = int64_t(9 * pixels() + 1) * estimates() + table_size();
    for (int i = 0; i < layers(); ++i)
      size += int64_t(kTerms / (fast ? 2 : 1) * inputs(i) + 2) * inputs(i + 1);
    return size;
  }
};

}  // namespace conv

struct ReconstructConv {
  int64_t batch;
  Axis y, x;
  conv::Shape shape;
  float scale;
  bool fast;
  const float *mosaic, *weights;
  float* out;  // (batch, shape.outputs, y.size, x.size)
};

// Pictures of (batch, height, width, channels), as windows of 4x4 outputs.
struct Windows {
  static constexpr int kTerms = 36, kMaxChannels = 4096;
  static constexpr int kAtOnce = 32;              // are transformed, and then multiplied together
  int64_t batch, height, width, inputs, outputs;  // the last two are multiples of conv::kPad

  int64_t count() const { return batch * ((height + 3) / 4) * ((width + 3) / 4); }
  int64_t groups() const { return ceil_div<int64_t>(count(), kAtOnce); }
};

struct Convolve {
  Windows windows;
  const float *x, *weight, *bias;  // the weight is (terms, inputs, outputs)
  float* out;
};

struct ConvolveGradient {
  Windows windows;
  const float *x, *grad;
  int64_t parts;   // no more than the windows
  float* partial;  // (parts, terms, inputs, outputs)
};

}  // namespace cfa
