// What a kernel is told. Arrays are contiguous unless strides are given. Each back end has a
// kernel for every op here; ops.h has checked the arguments by then.
#pragma once

#include <cstdint>

namespace cfa {

// Images are walked in bands of one tile's height, so a pixel's place in its band fixes its site.
struct MosaicShape {
  int64_t batch, channels, height, width, tile_height, tile_width;
};

template <class T>
struct MosaicForward {
  MosaicShape shape;
  double alpha;
  const T* x;       // (batch, channels, height, width)
  const T* logits;  // (channels, tile_height, tile_width)
  T* selection;     // like logits; scratch for the soft-max
  T* out;           // (batch, 1, height, width)
};

template <class T>
struct MosaicBackward {
  MosaicShape shape;
  double alpha;
  const T *grad, *x, *logits;
  T* selection;
  int64_t parts;   // from mosaic_parts()
  T* partial;      // (parts, channels, band); scratch, null without grad_logits
  T* grad_x;       // may be null
  T* grad_logits;  // may be null
};

// Into how many partial sums the back end splits the gradient of the logits.
int64_t mosaic_parts(const MosaicShape& shape);

// An element-wise step fused into a matrix product: see apply() in maths.h.
enum class Map { kNone, kRelu, kExp, kLog, kReluGrad, kExpGrad, kLogGrad };

template <class T>
struct Mapping {
  Map map = Map::kNone;
  const T* other = nullptr;  // for the gradient maps; laid out like the mapped matrix
  T offset = 0;              // for kLog and kLogGrad
};

template <class T>
struct Operand {
  const T* data;
  int64_t row_stride, depth_stride;  // at least one of them is 1
  Mapping<T> mapping;
};

// out[m, n] = map(sum over k of a[m, k] * b[n, k], plus bias[n])
template <class T>
struct Product {
  int64_t m, n, k;
  Operand<T> a, b;
  const T* bias;  // may be null
  Mapping<T> mapping;
  T* out;
  bool tf32;  // CUDA may round the operands to TF32
};

template <class T>
struct GateSum {
  int64_t rows, count;
  bool normalise;
  const T *proposals, *gates;  // (rows, count)
  T* out;                      // (rows)
};

template <class T>
struct GateSumBackward {
  GateSum<T> forward;  // out is null
  const T* grad;
  T *grad_proposals, *grad_gates;
};

struct Patches {
  int64_t batch, height, width, channels, filter_count, image_count, pixel_count;
  const uint16_t* pixels;  // every image, each as (rows, columns, channels)
  const int64_t* images;   // (image_count, 3): first element, rows, columns
  const float* filters;    // (filter_count, channels)
  const int64_t* step;     // in device memory, so that a replayed graph cuts new patches
  uint32_t seed;
  float noise_low, noise_high, jitter;
  float shot;    // the noise's variance grows by this for each unit of light
  float* scene;  // (batch, channels, height, width)
  float* light;  // (batch, filter_count, height, width)
};

// The paper's decoder. The CUDA kernel is compiled for these sizes; the CPU's takes any Shape.
namespace paper {
constexpr int kBlock = 8, kProposals = 24, kFeatures = 128, kColours = 3;
constexpr int kPositions = kBlock * kBlock, kValues = kColours * kProposals;

struct Shape {
  int block_height = kBlock, block_width = kBlock, outputs = kColours, proposals = kProposals;
};
}  // namespace paper

// One axis of a frame. The block grid starts `shift` pixels before the frame does.
struct Axis {
  int size, period, shift, block;
};

struct Reconstruct {
  int64_t batch;
  Axis y, x;
  paper::Shape shape;
  float scale;   // from the mosaic's units to the sensor's
  float offset;  // inside the log
  bool normalise, fast;
  int candidate;        // CUDA: which compiled shape to run; 0 is the device's default
  const float* mosaic;  // (batch, 1, y.size, x.size)
  const void* weights;  // as cfa_ext/decoders/packing.py lays them out
  float* out;           // (batch, shape.outputs, y.size, x.size)
};

// Bytes of packed weights that the back end reads; 0 if it has no kernel for these.
int64_t packed_bytes(bool fast, const paper::Shape& shape = {});

}  // namespace cfa
