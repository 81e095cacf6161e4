// The host twin of csrc/cuda/ptx.cuh. Forced in before each .cu file, it lets the host compiler
// build the CUDA kernels and their launchers unchanged. machine.cpp is the GPU that they run on.
#ifndef CFA_PTX_CUH
#define CFA_PTX_CUH

#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

struct Config {
  int multiprocessors = 3, shared_per_block = 227 * 1024;
  bool ampere = true;
  bool reverse = false;  // runs blocks, warps and lanes last to first
};
extern Config config;

// Totals since they were last cleared. A conflict is a shared-memory pass beyond the fewest that
// the access's width allows.
struct Counts {
  int64_t mma = 0, shared_passes = 0, bank_conflicts = 0, copied_bytes = 0, barriers = 0;
};
extern Counts counts;

// Throws std::runtime_error on a race, a deadlock, or a bad access or launch.
void run_grid(int64_t blocks, int threads, int shared_bytes, const std::function<void()>& kernel);
void access_shared(const void* address, int bytes, bool write);
uint64_t shuffle_xor(uint64_t value, int mask);
void wait_copies(int pending);

// Where element i of a lane's fragment lies, as (row, column) of A or C and (k, n) of B.
int2 f16_a(int lane, int i), f16_b(int lane, int i), tf32_a(int lane, int i);
int2 tf32_b(int lane, int i), accumulator(int lane, int i);
// Which lane's row, and which of its eight halves, ldmatrix gives a lane as its half i.
int2 matrix_source(int lane, int i);

}  // namespace machine

namespace cfa::ptx {

// A value, where the real one is a constant, so that one build also runs an older card's code.
#define CFA_IF_AMPERE if (machine::config.ampere)

inline int fresh_lane() { return threadIdx.x % 32; }
char* shared_memory();
void sync_block();
void sync_warp();
void copy_async_16(void* shared, const void* global);
void commit_copies();
uint4 load_matrices(const void* row);
void mma_f16(float (&c)[4], uint4 a, uint2 b);
void mma_tf32(float (&c)[4], uint4 a, uint2 b);
uint32_t to_tf32(float value);
uint32_t to_halves(float low, float high);
float exp2_approx(float x);

template <class T>
T load_shared(const void* from) {
  machine::access_shared(from, sizeof(T), false);
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store_shared(void* to, T value) {
  machine::access_shared(to, sizeof(T), true);
  memcpy(to, &value, sizeof value);
}

template <class T>
T shuffle_xor(T value, int mask) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = machine::shuffle_xor(bits, mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
void atomic_add(T* to, T value) {
  *to += value;  // fibers only switch at collectives
}

template <int Pending>
void wait_copies() {
  machine::wait_copies(Pending);
}

struct Card {
  int multiprocessors, shared_per_block, shared_per_multiprocessor;
};

inline Card current_card() {
  const machine::Config& c = machine::config;
  return {c.multiprocessors, c.shared_per_block, c.shared_per_block + 1024};
}

template <class... Args>
bool compiled_for_ampere(void (*)(Args...)) {
  return machine::config.ampere;
}

inline void zero(void* memory, size_t bytes, void*) { memset(memory, 0, bytes); }

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, int threads, int shared_bytes, void*,
            Args... args) {
  static_assert((sizeof(Args) + ... + 0) <= 4096, "too many bytes of kernel arguments");
  machine::run_grid(blocks, threads, shared_bytes, [&] { kernel(args...); });
}

}  // namespace cfa::ptx

#endif
