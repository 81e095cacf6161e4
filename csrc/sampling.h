// The random choices behind a training patch. Each is a hash of (seed, step, patch, counter), so
// every device cuts the same patches and a resumed run needs no generator state.
#pragma once

#include "maths.h"

namespace cfa {

// MurmurHash3's finaliser over a Weyl sequence.
CFA_INLINE uint32_t draw(uint32_t key, uint32_t counter) {
  uint32_t h = key + (counter + 1) * 0x9e3779b9u;
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

// Strictly between 0 and 1.
CFA_INLINE float uniform(uint32_t key, uint32_t counter) {
  return (float(int32_t(draw(key, counter) >> 9)) + 0.5f) * (1.f / 8388608);
}

// Box-Muller. The sine over half a turn has the distribution of the cosine over a whole one.
CFA_INLINE float gaussian(uint32_t key, uint32_t counter) {
  const float angle = 3.14159265f * (uniform(key, 2 * counter + 1) - 0.5f), q = angle * angle;
  const float tail = -1.f / 5040 + q * (1.f / 362880 - q * (1.f / 39916800));
  const float sine = angle * (1 + q * (-1.f / 6 + q * (1.f / 120 + q * tail)));
  return sqrtf(-2 * logarithm(uniform(key, 2 * counter))) * sine;
}

class Patch {
 public:
  CFA_INLINE Patch(const Patches& p, int64_t index) {
    key_ = draw(draw(draw(p.seed, 0), uint32_t(*p.step)), uint32_t(index));
    noise_key_ = draw(key_, kNoise);
    const float sigma = p.noise_low + (p.noise_high - p.noise_low) * uniform(key_, kLevel);
    variance_ = sigma * sigma, shot_ = p.shot;
    exposure_ = exponential(-1.5f * p.jitter * uniform(key_, kExposure));
    saturation_ = 1 + p.jitter * (uniform(key_, kSaturation) - 0.7f);

    const int64_t* image = p.images + 3 * (draw(key_, kImage) % p.image_count);
    const int64_t start = image[0], rows = image[1], columns = image[2];
    // The table lives on the device, where the host cannot check it.
    valid = start >= 0 && start <= p.pixel_count && rows >= p.height && columns >= p.width &&
            rows <= (p.pixel_count - start) / p.channels / columns;
    if (!valid) return;
    down_ = columns * p.channels;
    right_ = p.channels;
    first_ = start + draw(key_, kTop) % (rows - p.height + 1) * down_ +
             draw(key_, kLeft) % (columns - p.width + 1) * right_;
    const uint32_t flips = draw(key_, kFlips);
    if (flips & 1) first_ += (p.height - 1) * down_, down_ = -down_;
    if (flips & 2) first_ += (p.width - 1) * right_, right_ = -right_;
    if (flips & 4 && p.height == p.width) {
      const int64_t down = down_;
      down_ = right_, right_ = down;
    }
  }

  CFA_INLINE float stored(const Patches& p, int64_t channel, int64_t y, int64_t x) const {
    return float(p.pixels[first_ + y * down_ + x * right_ + channel]) * (1.f / 65535);
  }

  // Exposure and white balance. Three draws span the channels, so that a spectrum stays smooth.
  CFA_INLINE float gain(const Patches& p, int64_t channel) const {
    const float at = 2.f * channel / greater<int64_t>(p.channels - 1, 1);
    float balance = 0;
    for (int i = 0; i < 3; ++i)
      balance += greater(0.f, 1 - fabsf(at - i)) * uniform(key_, kBalance + i);
    return exposure_ * exponential(-0.7f * p.jitter * balance);
  }

  // `grey` is the mean of the pixel's channels. Without jitter this returns `value` exactly.
  CFA_INLINE float jittered(float value, float grey, float gain) const {
    return saturate(gain * (value + (saturation_ - 1) * (value - grey)));
  }

  // `element` counts through the patch's (filter, y, x).
  CFA_INLINE float noisy(float light, uint32_t element) const {
    const float sigma = sqrtf(variance_ + shot_ * greater(light, 0.f));
    return saturate(light + sigma * gaussian(noise_key_, element));
  }

  bool valid;

 private:
  enum { kImage, kTop, kLeft, kFlips, kLevel, kNoise, kExposure, kSaturation, kBalance };
  uint32_t key_, noise_key_;
  float variance_, shot_, exposure_, saturation_;
  int64_t first_ = 0, down_ = 0, right_ = 0;
};

}  // namespace cfa
