// What the conv decoder's kernel is told. Only the CPU has one.
#pragma once

#include "../maths.h"

namespace cfa {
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

}  // namespace cfa
