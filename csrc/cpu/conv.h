// The conv decoder over whole frames; cfa_ext/decoders/conv.py defines it. A task takes a rectangle
// down through every layer two lines at a time, so a layer keeps only four lines of its input.

// A rectangle of the block grid, with a margin of whole blocks for the network to reach into.
template <class T>
class ConvTask {
 public:
  ConvTask(const ReconstructConv& p, Region region, int height, int width)
      : p_(p),
        shape_(p.shape),
        region_(region),
        height_(height),
        width_(width),
        reach_(2 * shape_.layers()),
        top_(round_up(reach_ + 1, shape_.block_height)),
        left_(round_up(reach_ + 1, shape_.block_width)),
        rows_(round_up(height, shape_.block_height) + 2 * top_),
        columns_(round_up(width, shape_.block_width) + 2 * left_),
        pitch_(columns_ + (2 + kBatch) * shape_.block_width),
        span_(width + 2 * reach_) {
    const int64_t outputs = shape_.outputs, length = span_ / 2 + 4;
    const int widest = greater(shape_.inputs(0), shape_.inputs(1));
    int64_t in_lines = 0;
    for (int i = 0; i <= shape_.layers(); ++i) in_lines += 4 * length * shape_.inputs(i);
    const auto [s, estimate, tables, work, lines] = thread_buffers<5>(
        {int64_t(rows_ + 2 * shape_.block_height) * pitch_, outputs * rows_ * pitch_,
         3 * outputs * shape_.block_height * span_,
         std::max<int64_t>({Convolution<T>::scratch_size(widest), (4 * outputs + 2) * (span_ + 2),
                            kBatch * (9 * shape_.pixels() + shape_.estimates())}),
         in_lines});
    s_ = s, estimate_ = estimate, tables_ = tables, work_ = work;
    float* next = lines;
    for (int i = 0; i <= shape_.layers(); next += 4 * length * shape_.inputs(i++))
      rings_.push_back({next, shape_.inputs(i), int(length)});
  }

  void run() {
    const float* packed = p_.weights;
    load_mosaic();
    packed = estimate_linearly(packed);
    packed = repeat_tables(packed);
    std::vector<Convolution<T>> layers;
    for (int i = 0; i < shape_.layers(); packed = layers[i++].end())
      layers.emplace_back(packed, shape_.inputs(i), shape_.inputs(i + 1));

    const int last = shape_.layers() - 1;
    for (int step = 0; step < (height_ + 2 * reach_) / 4; ++step) {
      for (int y = 4 * step; y < 4 * step + 4; ++y) find_features(y);
      for (int i = 0; i <= last && i < step; ++i) {
        const bool closes_block = i > 0 && i % 2 == 0;
        layers[i].run(rings_[i], rings_[i + 1], closes_block ? &rings_[i - 1] : nullptr,
                      i % 2 && i < last, 2 * (step - 1 - i), width_ / 2 + 2 * (last - i), work_);
      }
      for (int y = 4 * step - 2 * reach_, end = y + 4; y >= 0 && y < end; ++y) store_line(y);
    }
  }

 private:
  // Coordinates count from the rectangle's first pixel.
  float* reading(int y, int x) const {
    return s_ + int64_t(y + top_ + shape_.block_height) * pitch_ + x + left_ + shape_.block_width;
  }
  float* estimate(int output, int y, int x) const {
    return estimate_ + (int64_t(output) * rows_ + y + top_) * pitch_ + x + left_;
  }

  void load_mosaic() {
    const int down = shape_.block_height, across = shape_.block_width;
    const int first = -left_ - across, end = columns_ - left_ + across;
    const int origin = region_.left - p_.x.shift;
    const int low = std::clamp(-origin, first, end),
              high = std::clamp(p_.x.size - origin, low, end);
    const float scale = p_.scale;
    for (int y = -top_ - down; y < rows_ - top_ + down; ++y) {
      const int64_t row = region_.image * p_.y.size + source_pixel<false>(p_.y, region_.top + y);
      const float* from = p_.mosaic + row * p_.x.size;
      float* to = reading(y, 0);
      CFA_SIMD for (int x = low; x < high; ++x) to[x] = saturate(from[origin + x] * scale);
      for (const auto& [begin, stop] : {std::pair(first, low), std::pair(high, end)})
        for (int x = begin; x < stop; ++x)
          to[x] = saturate(from[source_pixel<false>(p_.x, region_.left + x)] * scale);
    }
  }

  // Each of these two reads its part of the packed weights, and returns the rest.
  const float* estimate_linearly(const float* weight) {
    const int down = shape_.block_height, across = shape_.block_width;
    const int depth = 9 * shape_.pixels(), outputs = shape_.estimates();
    const float* bias = weight + int64_t(depth) * outputs;
    float* sums = work_ + kBatch * depth;
    for (int y = -top_; y < rows_ - top_; y += down)
      for (int x = -left_; x < columns_ - left_; x += kBatch * across) {
        for (int b = 0; b < kBatch; ++b)
          for (int line = 0; line < 3 * down; ++line)
            std::copy_n(reading(y - down + line, x + (b - 1) * across), 3 * across,
                        work_ + b * depth + line * 3 * across);
        multiply_batch<kBatch>(work_, depth, weight, outputs, sums);
        for (int line = 0; line < shape_.outputs * down; ++line)
          for (int b = 0; b < kBatch; ++b) {
            float* to = estimate(line / down, y + line % down, x + b * across);
            const float *from = sums + b * outputs + line * across, *plus = bias + line * across;
            for (int i = 0; i < across; i += 2)
              store(to + i, load<float, 8>(from + i) + load<float, 8>(plus + i));
          }
      }
    return bias + outputs;
  }

  const float* repeat_tables(const float* tables) {
    const int across = shape_.block_width, lines = 3 * shape_.outputs * shape_.block_height;
    for (int line = 0; line < lines; ++line)
      for (int x = 0, site = (left_ - reach_) % across; x < span_; ++x) {
        tables_[int64_t(line) * span_ + x] = tables[line * across + site];
        site = site + 1 < across ? site + 1 : 0;
      }
    opponent_ = tables + lines * across;
    return tables + shape_.table_size();
  }

  // One line of the stem's input; `line` and `x` count from the corner of what the network reaches.
  void find_features(int line) {
    const int y = line - reach_, outputs = shape_.outputs, span = span_;
    const auto table = [&](int which, int output) {
      const int down = shape_.block_height;
      return tables_ + (int64_t(which * outputs + output) * down + (y + top_) % down) * span;
    };
    const auto plane = [&](int which, int output) {
      return work_ + int64_t(which * outputs + output) * span;
    };
    float *misfit = plane(4, 0), *column = misfit + span;
    std::fill_n(misfit, span, 0.f);  // at first, the reading that the estimate predicts
    for (int o = 0; o < outputs; ++o) {
      const float *e = estimate(o, y, -reach_), *response = table(0, o);
      const float *above = e - pitch_ - 1, *here = e - 1, *below = e + pitch_ - 1;
      float *level = plane(0, o), *detail = plane(3, o);
      CFA_SIMD for (int x = 0; x < span + 2; ++x) column[x] = above[x] + here[x] + below[x];
      CFA_SIMD for (int x = 0; x < span; ++x) {
        level[x] = 4 * e[x] - 1;
        detail[x] = e[x] - (column[x] + column[x + 1] + column[x + 2]) * (1.f / 9);
        misfit[x] += e[x] * response[x];
      }
    }
    const float *s = reading(y, -reach_), ceiling = opponent_[outputs * outputs];
    CFA_SIMD for (int x = 0; x < span; ++x) misfit[x] = s[x] - lesser(misfit[x], ceiling);
    for (int o = 0; o < outputs; ++o) {
      float *opponent = plane(1, o), *weighted = plane(2, o);
      const float* gain = table(1, o);
      CFA_SIMD for (int x = 0; x < span; ++x) opponent[x] = 0, weighted[x] = gain[x] * misfit[x];
      for (int c = 0; c < outputs; ++c) {
        const float weight = opponent_[o * outputs + c], *detail = plane(3, c);
        CFA_SIMD for (int x = 0; x < span; ++x) opponent[x] += weight * detail[x];
      }
    }
    const int64_t channels = rings_[0].channels;
    for (int i = 0; i < 4 * outputs; ++i) {
      const float* from = i < 3 * outputs ? plane(0, i) : table(2, i - 3 * outputs);
      float* to = rings_[0](line / 2, 0) + 4 * i + line % 2 * 2;
      CFA_UNROLL for (int x = 0; x < span; x += 2, to += channels) memcpy(to, from + x, 8);
    }
  }

  void store_line(int y) const {
    const int row = region_.top + y - p_.y.shift, origin = region_.left - p_.x.shift;
    if (row < 0 || row >= p_.y.size) return;
    const int64_t channels = rings_.back().channels;
    const int begin = greater(0, -origin), end = lesser(width_, p_.x.size - origin);
    float* change = work_;
    for (int o = 0; o < shape_.outputs; ++o) {
      const float *from = rings_.back()(y / 2, 0) + 4 * o + y % 2 * 2, *e = estimate(o, y, 0);
      for (int x = 0; x < width_; x += 2, from += channels) memcpy(change + x, from, 8);
      float* to = p_.out + ((region_.image * shape_.outputs + o) * p_.y.size + row) * p_.x.size;
      CFA_SIMD for (int x = begin; x < end; ++x) to[origin + x] = saturate(e[x] + change[x]);
    }
  }

  const ReconstructConv& p_;
  const conv::Shape shape_;
  const Region region_;
  const int height_, width_, reach_, top_, left_, rows_, columns_, pitch_, span_;
  float *s_, *estimate_, *tables_, *work_;
  const float* opponent_;  // and after it, the most that a pixel can read
  std::vector<Ring> rings_;
};

template <class T>
void reconstruct(const ReconstructConv& p) {
  // Rectangles start on whole blocks and whole windows. Their width, on which the rounding depends,
  // is fixed, and with its margins fills whole batches.
  const int height = round_up(p.y.size + p.y.shift, 4), width = round_up(p.x.size + p.x.shift, 2);
  const int tall = std::lcm(p.shape.block_height, 4), block = p.shape.block_width;
  const int wide = (p.shape.outputs > 8 ? 284 : 540) / block * block;
  const int64_t across = ceil_div(width, wide), units = ceil_div(height, tall);
  // Margins favour tall rectangles, so they shrink only until every thread has its share.
  int64_t down = ceil_div(height, p.shape.outputs > 8 ? 256 : 768);
  const int64_t threads = thread_count(), most = lesser<int64_t>(units, height / 48);
  while (down < most && p.batch * down * across < 8 * threads && p.batch * down % threads) ++down;
  share_tasks(p.batch * down * across, [&](int64_t task) {
    const auto top = [&](int64_t y) { return lesser(height, int(units * y / down) * tall); };
    const int64_t y = task / across % down;
    const Region region{task / across / down, top(y), int(task % across) * wide};
    ConvTask<T>(p, region, top(y + 1) - region.top, lesser(wide, width - region.left)).run();
  });
}

inline void run(const ReconstructConv& p) {
  if constexpr (kHasPairs)
    if (p.fast) return reconstruct<Pair>(p);
  reconstruct<float>(p);
}
