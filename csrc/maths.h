// Scalar maths that both back ends share. What runs per pixel is free of branches and library
// calls, so that the CPU's loops over it vectorise.
#pragma once

#include <cmath>
#include <cstring>

#include "params.h"

#ifdef __CUDACC__
#define CFA_INLINE __host__ __device__ __forceinline__
#else
#define CFA_INLINE inline __attribute__((always_inline))
#endif

namespace cfa {

constexpr double kGateFloor = 1e-3;   // added to each gate before normalising
constexpr float kRound = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits

template <class T>
CFA_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CFA_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
CFA_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

CFA_INLINE constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

CFA_INLINE float saturate(float x) { return lesser(greater(x, 0.f), 1.f); }  // NaN gives 0

template <class To, class From>
CFA_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

CFA_INLINE double exponential(double x) { return exp(x); }
CFA_INLINE double logarithm(double x) { return log(x); }

CFA_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  x = lesser(89.f, greater(-104.f, x));  // in this order NaN passes
  const float rounded = x * 1.44269504f + kRound;
  const float n = rounded - kRound;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  float series = 1.f / 5040;
  series = series * r + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  // 2^n as two factors, so that overflow and gradual underflow come out right.
  const uint32_t biased = bits_as<uint32_t>(rounded) - bits_as<uint32_t>(+kRound) + 254;
  return series * bits_as<float>(biased / 2 << 23) * bits_as<float>((biased - biased / 2) << 23);
#endif
}

CFA_INLINE float logarithm(float x) {
#ifdef __CUDA_ARCH__
  return logf(x);
#else
  const bool subnormal = x < 1.17549435e-38f;
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const uint32_t bits = bits_as<uint32_t>(subnormal ? x * 8388608.f : x) - kRootHalf;
  const float n = float(int32_t(bits) >> 23) - (subnormal ? 23.f : 0.f);
  const float m = bits_as<float>((bits & 0x7fffff) + kRootHalf);  // x / 2^n, within sqrt 2 of 1
  const float s = (m - 1) / (m + 1), q = s * s;                   // log m = 2 atanh s
  const float series = 2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9))));
  const float finite = x < INFINITY ? n * 0.693147181f + s * series : x;
  const float outside = x == 0 ? -INFINITY : NAN;
  return x > 0 ? finite : outside;
#endif
}

// `other` is the activation's output for kReluGrad and kExpGrad, and the log's input for kLogGrad.
template <class T>
CFA_INLINE T apply(Map map, T value, T other, T offset) {
  switch (map) {
    case Map::kRelu:
      return value < 0 ? 0 : value;
    case Map::kExp:
      return exponential(value);
    case Map::kLog:
      return logarithm(value + offset);
    case Map::kReluGrad:
      return other > 0 ? value : 0;
    case Map::kExpGrad:
      return value * other;
    case Map::kLogGrad:
      return value / (other + offset);
    default:
      return value;
  }
}

CFA_INLINE constexpr bool reads_other(Map map) { return map >= Map::kReluGrad; }

template <Map M>
struct Fixed {
  static constexpr Map kMap = M;
};

// Calls body(Fixed<map>()), which takes the choice of map out of the body's loop.
template <class Body>
CFA_INLINE void with_map(Map map, Body body) {
  if (map == Map::kNone)
    body(Fixed<Map::kNone>());
  else if (map == Map::kRelu)
    body(Fixed<Map::kRelu>());
  else if (map == Map::kExp)
    body(Fixed<Map::kExp>());
  else if (map == Map::kLog)
    body(Fixed<Map::kLog>());
  else if (map == Map::kReluGrad)
    body(Fixed<Map::kReluGrad>());
  else if (map == Map::kExpGrad)
    body(Fixed<Map::kExpGrad>());
  else
    body(Fixed<Map::kLogGrad>());
}

CFA_INLINE int64_t sites(const MosaicShape& s) { return s.tile_height * s.tile_width; }
CFA_INLINE int64_t bands(const MosaicShape& s) { return ceil_div(s.height, s.tile_height); }
CFA_INLINE int64_t band_size(const MosaicShape& s) {
  return lesser(s.tile_height, s.height) * s.width;
}

// Equation 1 at one site. An infinite alpha selects the first of the largest logits.
template <class T>
CFA_INLINE void select_site(const MosaicShape& s, double alpha, const T* logits, T* selection,
                            int64_t site) {
  const int64_t stride = sites(s), end = s.channels * stride;
  int64_t best = site;
  for (int64_t i = site; i < end; i += stride) best = logits[i] > logits[best] ? i : best;
  double sum = 0;
  for (int64_t i = site; i < end; i += stride) {
    selection[i] =
        alpha == INFINITY ? T(i == best) : exponential(T(alpha * (logits[i] - logits[best])));
    sum += selection[i];
  }
  for (int64_t i = site; i < end; i += stride) selection[i] = T(selection[i] / sum);
}

// Turns the gradient of one site's selection into that of its logits, in place.
template <class T>
CFA_INLINE void select_site_backward(const MosaicShape& s, double alpha, const T* selection,
                                     T* grad, int64_t site) {
  const int64_t stride = sites(s), end = s.channels * stride;
  double mean = 0;
  for (int64_t i = site; i < end; i += stride) mean += double(selection[i]) * grad[i];
  for (int64_t i = site; i < end; i += stride)
    grad[i] = alpha == INFINITY ? 0 : T(alpha * selection[i] * (grad[i] - mean));
}

// Pads by whole tile periods, so that a pixel outside the frame has its site's filter.
template <bool PowerOfTwo = true>
CFA_INLINE int source_pixel(const Axis& axis, int on_grid) {
  const int i = on_grid - axis.shift, last = axis.size - 1, period = axis.period;
  const auto wrap = [=](int v) {
    return PowerOfTwo ? v & (period - 1) : (v + 1) % period + period - 1;
  };
  return i < 0 ? wrap(i) : i > last ? last - wrap(last - i) : i;
}

CFA_INLINE int blocks(const Axis& axis) { return ceil_div(axis.size + axis.shift, axis.block); }

// A rectangle of blocks: its image, and its first pixel on the block grid.
struct Region {
  int64_t image;
  int top, left;
};

// Cuts the batch into regions of Rows x Columns blocks.
template <int Rows, int Columns>
struct Regions {
  int down, across, height, width;
  int64_t count;

  CFA_INLINE explicit Regions(const Reconstruct& p)
      : down(ceil_div(blocks(p.y), Rows)),
        across(ceil_div(blocks(p.x), Columns)),
        height(Rows * p.y.block),
        width(Columns * p.x.block),
        count(p.batch * down * across) {}

  CFA_INLINE Region operator[](int64_t i) const {
    const int64_t row = i / across;
    return {row / down, int(row % down) * height, int(i % across) * width};
  }
};

}  // namespace cfa
