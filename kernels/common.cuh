// Device helpers shared by every kernel. No CUDA header is included, which keeps compiles short.
// Upper-case names that a kernel uses without defining are constants supplied by the planner.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using bf16 = u16;

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
#define MINUS_INFINITY __int_as_float(0xff800000)
#ifndef CLUSTER_DIMS
#define CLUSTER_DIMS
#endif

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__device__ inline bool in_range(int index, int size) { return u32(index) < u32(size); }

// The warp's number, in a form that the compiler knows to be the same in all lanes.
template <int BLOCK> __device__ inline int uniform_warp() {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  __builtin_assume(warp >= 0 && warp < BLOCK / 32);
  return warp;
}

template <class T> __device__ inline T pick(int index, T a, T b, T c) {
  return index == 0 ? a : index == 1 ? b : c;
}

// Programmatic dependent launch. Before `wait_for_inputs` a kernel writes nothing, and reads only
// its parameters and the buffers that its launch marks as `early`: weights, or tensors that the
// planner then settles with a plain edge after their writer. Every block waits, so a finished kernel
// implies that all kernels before it have finished. Never mark a pointer `__restrict__` or load
// through `.nc`: ptxas moves such loads across the wait.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A row count: the one that the step `published`, or else the argument. A published count lets the
// batch size change with no rebind. It may be read before the wait, since the planner puts a plain
// edge after its writer.
__device__ inline int live_count(const int* published, int argument) {
  return published ? *published : argument;
}

// Data that a step reads ONCE leaves L2 first, and so does not push out code and activations.
template <bool ONCE> __device__ inline u64 l2_policy() {
  u64 policy;
  if constexpr (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void prefetch_l1(const void* pointer) { asm volatile("prefetch.global.L1 [%0];" :: "l"(pointer)); }

__device__ inline float widen(bf16 x) { return __uint_as_float(u32(x) << 16); }

__device__ inline u32 narrow_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline bf16 narrow(float x) { return bf16(narrow_pair(x, 0.f)); }

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
  return product;
}

// x * (gain + OFFSET), rounded once, for an OFFSET of 0 or 1.
template <int OFFSET> __device__ inline u32 apply_gains(u32 x, u32 gains) {
  u32 product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(x), "r"(gains), "r"(OFFSET ? x : 0x80008000u));
  return product;
}

// COUNT adjacent bf16 values, moved by one instruction.
template <int COUNT> struct alignas(2 * COUNT) Packed {
  bf16 at[COUNT];
};

template <int COUNT> __device__ inline void load_floats(float (&to)[COUNT], const bf16* from) {
  const Packed<COUNT> packed = *reinterpret_cast<const Packed<COUNT>*>(from);
#pragma unroll
  for (int i = 0; i < COUNT; i++) to[i] = widen(packed.at[i]);
}

template <int COUNT> __device__ inline void store_floats(bf16* to, const float (&from)[COUNT]) {
  Packed<COUNT> packed;
#pragma unroll
  for (int i = 0; i < COUNT; i++) packed.at[i] = narrow(from[i]);
  *reinterpret_cast<Packed<COUNT>*>(to) = packed;
}

enum Activation { IDENTITY, SILU, GELU_TANH, CLAMPED_SWIGLU, RELU, GELU_ERF };

// The standard normal distribution's share below x, within 1e-7 (Abramowitz and Stegun, 26.2.17).
// It takes fewer registers than `erff`, and does not cancel in the lower tail.
__device__ inline float normal_share(float x) {
  const float t = __fdividef(1.f, 1.f + 0.2316419f * fabsf(x));
  const float series = t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float tail = 0.3989422804f * __expf(-0.5f * x * x) * series;
  return x < 0.f ? tail : 1.f - tail;
}

__device__ inline float activate(int activation, float x) {
  if (activation == IDENTITY) return x;
  if (activation == RELU) return x < 0.f ? 0.f : x;
  if (activation == GELU_ERF) return x * normal_share(x);
  // tanh-GELU is x * sigmoid(2u), so the other kinds share the last step.
  const float t = activation == GELU_TANH ? 1.5957691216f * (x + 0.044715f * x * x * x)
                  : activation == SILU    ? x : 1.702f * x;
  return __fdividef(x, 1.f + __expf(-t));
}

__device__ inline float gate(int activation, float x, float up, float limit) {
  if (activation == CLAMPED_SWIGLU) {  // by comparisons, which let a NaN through
    x = x > limit ? limit : x;
    up = (up > limit ? limit : up < -limit ? -limit : up) + 1.f;
  }
  return activate(activation, x) * up;
}

// What becomes of a product that has no gate. A ReLU then gates itself.
__device__ inline float ungated(int activation, float x) {
  return activation == RELU ? x * activate(RELU, x) : activate(activation, x);
}

// Keys order as their floats do. Those of numbers are above zero.
__device__ inline u32 key_of(float value) {
  const u32 bits = __float_as_uint(value + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ inline float value_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

struct Sum {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <class T> __device__ T operator()(T a, T b) const { return max(a, b); }
};

// Combines each aligned run of LANES lanes; all of them get the result.
template <int LANES = 32, class T, class Combine>
__device__ inline T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

template <int BLOCK, class T, class Combine>
__device__ inline T block_reduce(T value, Combine combine) {
  value = warp_reduce(value, combine);
  if constexpr (BLOCK > 32) {
    __shared__ T of_warp[BLOCK / 32];
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < BLOCK / 32; warp++) value = combine(value, of_warp[warp]);
  }
  return value;
}

// The sum of `value` over this lane and those before it.
template <class T> __device__ inline T warp_prefix(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

// The sum of `value` over the threads before this one; `total` gets the sum over all.
template <int BLOCK, class T> __device__ inline T block_prefix(T value, T& total) {
  __shared__ T of_warp[BLOCK / 32];
  T through = warp_prefix(value);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = through;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int warp = 0; warp < BLOCK / 32; warp++) {
    if (warp == threadIdx.x / 32) through += total;
    total += of_warp[warp];
  }
  return through - value;
}

// True in the last of `blocks` blocks to get here, which then sees what all of them wrote.
// The counter wraps to zero, ready for the next kernel.
__device__ inline bool last_to_arrive(u32* counter, u32 blocks) {
  __syncthreads();  // the block's writes come before its arrival
  u32 before = 0;
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
  return __syncthreads_or(threadIdx.x == 0 && before == blocks - 1);
}

// The last index in [0, count) whose key is at most `value`. Keys ascend.
template <class Key> __device__ inline int last_at_most(int value, int count, Key key) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (key(middle) <= value) low = middle; else high = middle;
  }
  return low;
}

// Output number `counter` of the SplitMix64 generator that starts at `seed`.
__device__ inline u64 random_bits(u64 seed, u64 counter) {
  u64 z = seed + (counter + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}
