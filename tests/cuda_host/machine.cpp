// A GPU on the host. Each thread is a fiber. A warp runs as far ahead as its barriers allow, and
// every word of shared memory remembers who last touched it, so a race is an error in any order.
// Built without sanitizers, which would not follow the switches of stack; the kernels have them.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "shim.h"

extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);

Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

Config config;
Counts counts;

// From the PTX manual's figures for mma.m16n8k16, mma.m16n8k8 and ldmatrix.
int2 f16_a(int l, int i) { return {l / 4 + i / 2 % 2 * 8, l % 4 * 2 + i % 2 + i / 4 * 8}; }
int2 f16_b(int l, int i) { return {l % 4 * 2 + i % 2 + i / 2 * 8, l / 4}; }
int2 tf32_a(int l, int i) { return {l / 4 + i % 2 * 8, l % 4 + i / 2 * 4}; }
int2 tf32_b(int l, int i) { return {l % 4 + i * 4, l / 4}; }
int2 accumulator(int l, int i) { return {l / 4 + i / 2 * 8, l % 4 * 2 + i % 2}; }
int2 matrix_source(int l, int i) { return {i / 2 * 8 + l / 4, l % 4 * 2 + i % 2}; }

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 128 << 10, kMany = -1, kNobody = -2;

enum class Wait { kNothing, kDone, kBlock, kWarp, kShuffle, kMatrices, kF16, kTf32 };

struct Span {
  int offset, bytes;
};

struct Copy {
  int offset;
  char bytes[16];
};

struct Thread {
  void* jump[5];
  bool started;
  Wait wait;
  uint4 a;  // the operands and results of the collective that it waits at
  uint2 b;
  float* c;
  uint64_t value;
  int argument;
  std::vector<Span> accesses;  // since the last collective
  std::vector<Copy> open_copies;
  std::deque<std::vector<Copy>> groups;
};

struct Touch {
  int warp = kNobody, lane = 0;
  int64_t block_epoch = 0, warp_epoch = 0;
};

struct Word {
  Touch write, read;
  bool in_flight = false;
};

alignas(128) char shared[227 * 1024];
std::vector<Word> words;
std::vector<Thread> threads;
int64_t block_epoch, warp_epochs[kMaxThreads / 32];
const std::function<void()>* body;
void* scheduler[5];
std::string failure;

Thread& self() { return threads[threadIdx.x]; }

// noipa: callers must assume that these change every register and all memory.
[[gnu::noipa]] void jump_to(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noipa]] void suspend(Wait wait) {
  self().wait = wait;
  if (!__builtin_setjmp(self().jump)) jump_to(scheduler);
}

// Exceptions cannot leave a fiber, so it reports and is never resumed.
void require(bool condition, const char* message) {
  if (condition) return;
  failure = message;
  suspend(Wait::kDone);
}

void start() {
  (*body)();
  suspend(Wait::kDone);
}

[[gnu::noipa]] void enter(int id) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, size_t(kMaxThreads) * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  // A fiber that failed never unwound, so ASan's marks on its frames are still there.
  __asan_unpoison_memory_region(stacks + size_t(id + 1) * kStackBytes - (64 << 10), 64 << 10);
  static ucontext_t context;
  getcontext(&context);
  // Staggered, so that the fibers' frames do not share cache sets.
  context.uc_stack = {stacks + size_t(id) * kStackBytes, 0, size_t(kStackBytes - id % 32 * 1088)};
  makecontext(&context, start, 0);
  setcontext(&context);
}

[[gnu::noipa]] void resume(int id) {
  threadIdx.x = id;
  if (__builtin_setjmp(scheduler)) return;
  if (std::exchange(self().started, true)) jump_to(self().jump);
  enter(id);
}

void raise_failure() {
  if (failure.empty()) return;
  throw std::runtime_error(std::exchange(failure, "") + " (block " + std::to_string(blockIdx.x) +
                           ", thread " + std::to_string(threadIdx.x) + ")");
}

bool precedes(const Touch& then, const Touch& now) {
  return then.warp == kNobody || then.block_epoch < now.block_epoch ||
         (then.warp == now.warp && (then.lane == now.lane || then.warp_epoch < now.warp_epoch));
}

// Returns what is wrong with the access, if anything.
const char* touch(int thread, int offset, int bytes, bool write) {
  const Touch now{thread / 32, thread % 32, block_epoch, warp_epochs[thread / 32]};
  for (int i = offset / 4; i < (offset + bytes) / 4; ++i) {
    Word& word = words[i];
    if (word.in_flight) return "missing wait: shared memory used while a copy to it is in flight";
    if (!precedes(word.write, now) || (write && !precedes(word.read, now)))
      return "missing barrier: a race on shared memory";
    if (write)
      word.write = now;
    else if (precedes(word.read, now))
      word.read = now;
    else
      word.read = {word.read.warp == now.warp ? now.warp : kMany, kMany, block_epoch,
                   now.warp_epoch};
  }
  return nullptr;
}

int checked_offset(const void* address, int bytes) {
  const int64_t offset = static_cast<const char*>(address) - shared;
  require(offset >= 0 && offset + bytes <= int64_t(words.size()) * 4,
          "shared memory out of bounds");
  require(offset % bytes == 0, "misaligned shared memory");
  return int(offset);
}

// A pass serves 128 bytes' worth of lanes, and is repeated for each further word in a bank.
void count_passes(Thread* warp) {
  size_t most = 0;
  for (int l = 0; l < 32; ++l) most = std::max(most, warp[l].accesses.size());
  for (size_t i = 0; i < most; ++i) {
    int seen[32][32], depth[32] = {}, bytes = 0, passes = 0;
    for (int l = 0; l < 32; ++l) {
      if (i >= warp[l].accesses.size()) continue;
      const Span span = warp[l].accesses[i];
      // Aligned accesses of one width overlap wholly or not at all, so the first word tells.
      const int word = span.offset / 4, bank = word % 32;
      if (std::find(seen[bank], seen[bank] + depth[bank], word) == seen[bank] + depth[bank])
        seen[bank][depth[bank]++] = word;
      passes = std::max(passes, depth[bank]);
      if ((bytes += span.bytes) < 128) continue;
      counts.shared_passes += passes, counts.bank_conflicts += passes - 1;
      bytes = passes = 0;
      std::fill_n(depth, 32, 0);
    }
    counts.shared_passes += passes, counts.bank_conflicts += std::max(passes - 1, 0);
  }
  for (int l = 0; l < 32; ++l) warp[l].accesses.clear();
}

template <class Element, int Depth>
void multiply(Thread* warp, int2 (*a_place)(int, int), int2 (*b_place)(int, int)) {
  const auto value = [](Element e) {
    if constexpr (sizeof e == 2)
      return float(e);
    else
      return std::bit_cast<float>(e & 0xffffe000);  // TF32 ignores the low bits
  };
  float a[16][Depth], b[Depth][8], product[16][8] = {};
  for (int l = 0; l < 32; ++l) {
    const auto as = std::bit_cast<std::array<Element, Depth / 2>>(warp[l].a);
    const auto bs = std::bit_cast<std::array<Element, Depth / 4>>(warp[l].b);
    for (int i = 0; i < Depth / 2; ++i) a[a_place(l, i).x][a_place(l, i).y] = value(as[i]);
    for (int i = 0; i < Depth / 4; ++i) b[b_place(l, i).x][b_place(l, i).y] = value(bs[i]);
  }
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < Depth; ++k)
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
  for (int l = 0; l < 32; ++l)
    for (int i = 0; i < 4; ++i) warp[l].c[i] += product[accumulator(l, i).x][accumulator(l, i).y];
  ++counts.mma;
}

void load_matrices(int first) {
  for (int l = 0; l < 32; ++l) {
    std::array<uint16_t, 8> halves;
    for (int i = 0; i < 8; ++i) {
      const int offset =
          threads[first + matrix_source(l, i).x].argument + 2 * matrix_source(l, i).y;
      memcpy(&halves[i], shared + offset, 2);
      if (const char* problem = i % 2 ? nullptr : touch(first + l, offset, 4, false))
        failure = problem;
    }
    threads[first + l].a = std::bit_cast<uint4>(halves);
  }
}

// Runs a warp until it ends or reaches a block barrier, which it reports.
bool run_warp(int first) {
  Thread* warp = &threads[first];
  for (;;) {
    for (int i = 0; i < 32; ++i) {
      const int lane = config.reverse ? 31 - i : i;
      if (warp[lane].wait != Wait::kDone) resume(first + lane);
      raise_failure();
    }
    count_passes(warp);
    const Wait wait = warp[0].wait;
    if (std::any_of(warp, warp + 32, [&](const Thread& t) { return t.wait != wait; }))
      throw std::runtime_error("the lanes of a warp did not all reach a collective");
    if (wait == Wait::kDone || wait == Wait::kBlock) return wait == Wait::kBlock;
    if (wait == Wait::kWarp) ++warp_epochs[first / 32];
    if (wait == Wait::kMatrices) load_matrices(first);
    if (wait == Wait::kF16) multiply<_Float16, 16>(warp, f16_a, f16_b);
    if (wait == Wait::kTf32) multiply<uint32_t, 8>(warp, tf32_a, tf32_b);
    if (wait == Wait::kShuffle) {
      uint64_t values[32];
      for (int l = 0; l < 32; ++l) values[l] = warp[l ^ warp[l].argument].value;
      for (int l = 0; l < 32; ++l) warp[l].value = values[l];
      ++counts.shared_passes;
    }
    raise_failure();
  }
}

void run_block(int shared_bytes) {
  const int warps = blockDim.x / 32;
  memset(shared, 0xff, shared_bytes);  // NaN in every float type
  words.assign(shared_bytes / 4, {});
  threads.assign(blockDim.x, {});
  for (;;) {
    int waiting = 0;
    for (int i = 0; i < warps; ++i) waiting += run_warp(32 * (config.reverse ? warps - 1 - i : i));
    if (!waiting) break;
    if (waiting < warps) throw std::runtime_error("a warp ended while others wait at a barrier");
    ++block_epoch, ++counts.barriers;
  }
  if (std::any_of(words.begin(), words.end(), [](const Word& w) { return w.in_flight; }))
    throw std::runtime_error("missing wait: a block ended with a copy in flight");
}

void collective_product(Wait kind, float* c, uint4 a, uint2 b) {
  self().a = a, self().b = b, self().c = c;
  suspend(kind);
}

}  // namespace

void run_grid(int64_t blocks, int count, int shared_bytes, const std::function<void()>& kernel) {
  if (blocks < 1 || blocks > INT32_MAX || count < 32 || count > kMaxThreads || count % 32 ||
      shared_bytes > config.shared_per_block)
    throw std::runtime_error("the launch is outside the card's limits");
  body = &kernel, gridDim.x = blocks, blockDim.x = count;
  for (int64_t i = 0; i < blocks; ++i) {
    blockIdx.x = config.reverse ? blocks - 1 - i : i;
    run_block(shared_bytes);
  }
}

void access_shared(const void* address, int bytes, bool write) {
  const int offset = checked_offset(address, bytes);
  const char* problem = touch(threadIdx.x, offset, bytes, write);
  require(!problem, problem);
  self().accesses.push_back({offset, bytes});
}

uint64_t shuffle_xor(uint64_t value, int mask) {
  self().value = value, self().argument = mask;
  suspend(Wait::kShuffle);
  return self().value;
}

// A copy lands only here, as a write by the thread that made it.
void wait_copies(int pending) {
  for (auto& groups = self().groups; int(groups.size()) > pending; groups.pop_front())
    for (const Copy& copy : groups.front()) {
      for (int i = 0; i < 4; ++i) words[copy.offset / 4 + i].in_flight = false;
      touch(threadIdx.x, copy.offset, 16, true);
      memcpy(shared + copy.offset, copy.bytes, 16);
    }
}

}  // namespace machine

namespace cfa::ptx {

using namespace machine;

char* shared_memory() { return shared; }
void sync_block() { suspend(Wait::kBlock); }
void sync_warp() { suspend(Wait::kWarp); }

void copy_async_16(void* to, const void* from) {
  require(reinterpret_cast<uintptr_t>(from) % 16 == 0, "misaligned cp.async source");
  access_shared(to, 16, true);  // it may land at once
  Copy copy{checked_offset(to, 16), {}};
  void* (*volatile checked_copy)(void*, const void*, size_t) = memcpy;  // ASan watches this one
  checked_copy(copy.bytes, from, 16);
  for (int i = 0; i < 4; ++i) words[copy.offset / 4 + i].in_flight = true;
  self().open_copies.push_back(copy);
  counts.copied_bytes += 16;
}

void commit_copies() { self().groups.push_back(std::exchange(self().open_copies, {})); }

uint4 load_matrices(const void* row) {
  self().argument = checked_offset(row, 16);
  self().accesses.push_back({self().argument, 16});
  suspend(Wait::kMatrices);
  return self().a;
}

void mma_f16(float (&c)[4], uint4 a, uint2 b) { collective_product(Wait::kF16, c, a, b); }
void mma_tf32(float (&c)[4], uint4 a, uint2 b) { collective_product(Wait::kTf32, c, a, b); }

uint32_t to_tf32(float value) {  // to nearest, ties away from zero
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isfinite(value) ? (bits + 0x1000) & 0xffffe000 : bits;
}

uint32_t to_halves(float low, float high) {
  const auto half = [](float x) { return _Float16(std::clamp(x, -65504.f, 65504.f)); };
  return std::bit_cast<uint32_t>(std::array{half(low), half(high)});
}

float exp2_approx(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace cfa::ptx
