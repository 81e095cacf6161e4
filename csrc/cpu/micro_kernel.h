// Vector types, and the register-blocked product that every matrix kernel is built on.

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
constexpr int kRows = 6;  // with kVectors, fills three quarters of the registers with sums

using Pair = int32_t;  // two int16 values; a sum of their products has the same type

template <class T, int Bytes = kVectorBytes>
CFA_INLINE Vector<T, Bytes> load(const T* from) {
  Vector<T, Bytes> v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class T, class V>
CFA_INLINE void store(T* to, V v) {
  memcpy(to, &v, sizeof v);
}

template <class T>
CFA_INLINE Vector<T> multiply_add(Vector<T> sum, T a, Vector<T> b) {
  return sum + a * b;
}

#ifdef CFA_DOT_PAIRS
constexpr bool kHasPairs = true;
template <>
CFA_INLINE Vector<Pair> multiply_add(Vector<Pair> sum, Pair a, Vector<Pair> b) {
  return Vector<Pair>(CFA_DOT_PAIRS(sum, b, Vector<Pair>{} + a));
}
#else
constexpr bool kHasPairs = false;
#endif

template <class T, int Rows, int Vectors>
struct Sums {
  Vector<T> at[Rows][Vectors] = {};

  // One step along the depth: adds a[row] * b[vector] to each sum.
  CFA_INLINE void add(const T* a, int64_t row_stride, const T* b, int64_t vector_stride) {
    Vector<T> columns[Vectors];
    CFA_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(b + v * vector_stride);
    CFA_UNROLL for (int r = 0; r < Rows; ++r) {
      CFA_UNROLL for (int v = 0; v < Vectors; ++v) {
        at[r][v] = multiply_add<T>(at[r][v], a[r * row_stride], columns[v]);
      }
    }
  }

  CFA_INLINE void read(const T* from, int64_t row_stride, int64_t vector_stride) {
    CFA_UNROLL for (int r = 0; r < Rows; ++r) {
      CFA_UNROLL for (int v = 0; v < Vectors; ++v) {
        at[r][v] = load(from + r * row_stride + v * vector_stride);
      }
    }
  }

  CFA_INLINE void write(T* to, int64_t row_stride, int64_t vector_stride) const {
    CFA_UNROLL for (int r = 0; r < Rows; ++r) {
      CFA_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(to + r * row_stride + v * vector_stride, at[r][v]);
      }
    }
  }
};

// Memory that a thread keeps between calls, zeroed at first use.
template <class Scratch>
Scratch& thread_scratch() {
  static thread_local const std::unique_ptr<Scratch> scratch = std::make_unique<Scratch>();
  return *scratch;
}

// The same for arrays whose sizes vary. Each starts on a cache line, and holds old values.
template <int Count>
std::array<float*, Count> thread_buffers(const std::array<int64_t, Count>& sizes) {
  auto& memory = thread_scratch<std::vector<float>>();
  const size_t needed = std::accumulate(sizes.begin(), sizes.end(), int64_t(16 * Count));
  if (memory.size() < needed) memory = std::vector<float>(needed + needed / 8);
  std::array<float*, Count> buffers;
  uintptr_t next = reinterpret_cast<uintptr_t>(memory.data());
  for (int i = 0; i < Count; next += sizes[i++] * sizeof(float))
    buffers[i] = reinterpret_cast<float*>(next = ceil_div<uintptr_t>(next, 64) * 64);
  return buffers;
}

// Threads take tasks as they come free, so that a slow core holds nobody up.
template <class Body>
void share_tasks(int64_t count, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel(lesser(count, thread_count()), 1, [&](int64_t, int64_t) {
    for (int64_t task; (task = next++) < count;) body(task);
  });
}
