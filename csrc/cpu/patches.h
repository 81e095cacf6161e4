// Cuts, flips, filters and noises training patches.

inline void cut_patch(const Patches& p, int64_t index) {
  const Patch patch(p, index);
  const int64_t area = p.height * p.width;
  float* scene = p.scene + index * p.channels * area;
  float* light = p.light + index * p.filter_count * area;
  if (!patch.valid) {
    std::fill_n(scene, p.channels * area, NAN);
    std::fill_n(light, p.filter_count * area, NAN);
    return;
  }
  for (int64_t y = 0; y < p.height; ++y)
    for (int64_t c = 0; c < p.channels; ++c)
      for (int64_t x = 0; x < p.width; ++x)
        scene[c * area + y * p.width + x] = patch.stored(p, c, y, x);

  const auto mix = [&](float* to, auto weight) {
    std::fill_n(to, area, 0.f);
    for (int64_t c = 0; c < p.channels; ++c) {
      const float w = weight(c);
      CFA_SIMD for (int64_t i = 0; i < area; ++i) to[i] += w * scene[c * area + i];
    }
  };
  if (p.jitter) {
    float* grey = light;  // not yet in use
    mix(grey, [&](int64_t) { return 1.f / p.channels; });
    for (int64_t c = 0; c < p.channels; ++c) {
      const float gain = patch.gain(p, c);
      float* plane = scene + c * area;
      CFA_SIMD for (int64_t i = 0; i < area; ++i) plane[i] =
          patch.jittered(plane[i], grey[i], gain);
    }
  }
  for (int64_t f = 0; f < p.filter_count; ++f)
    mix(light + f * area, [&](int64_t c) { return p.filters[f * p.channels + c]; });
  const int64_t count = p.filter_count * area;
  CFA_SIMD for (int64_t i = 0; i < count; ++i) light[i] = patch.noisy(light[i], uint32_t(i));
}

inline void run(const Patches& p) {
  parallel(p.batch, grain_for(4 * p.height * p.width), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) cut_patch(p, index);
  });
}
