// The `Team` of softmax.h as a CUDA block. Each thread owns every kThreads-th pack of 8 columns.
#pragma once

#include "../softmax.h"

namespace rlkern {
namespace {

template <int kThreads>
struct Block {
  using Vec = float;
  static constexpr int kLanes = 1, kParts = 8;

  static RLKERN_INLINE int first() { return threadIdx.x * kParts; }
  static RLKERN_INLINE int step() { return kThreads * kParts; }
  static RLKERN_INLINE bool leads() { return threadIdx.x == 0; }
  static RLKERN_INLINE float lane(float x) { return x; }
  static RLKERN_INLINE int columns(int start) { return start; }
  static RLKERN_INLINE float exp2(float x) { return x <= kFloor ? 0.f : exp2f(x); }
  static RLKERN_INLINE float larger(float a, float b) { return a > b ? a : b; }
  static RLKERN_INLINE bool any_above(float x, float limit) { return x > limit; }

  template <class T>
  struct alignas(16) Packed {
    T values[kParts];
  };

  static RLKERN_INLINE bool is_whole(const void* address, int count) {
    return count >= kParts && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }

  template <class T>
  static RLKERN_INLINE void load(float (&pack)[kParts], const T* from, int count) {
    if (is_whole(from, count)) {
      const Packed<T> packed = *reinterpret_cast<const Packed<T>*>(from);
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) pack[i] = static_cast<float>(packed.values[i]);
    } else {
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) pack[i] = i < count ? static_cast<float>(from[i]) : 0.f;
    }
  }

  template <class T>
  static RLKERN_INLINE void store(const float (&pack)[kParts], T* to, int count) {
    if (is_whole(to, count)) {
      Packed<T> packed;
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) packed.values[i] = static_cast<T>(pack[i]);
      *reinterpret_cast<Packed<T>*>(to) = packed;
    } else {
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i)
        if (i < count) put(to + i, pack[i]);
    }
  }

  template <class T>
  static RLKERN_INLINE void put(T* to, float value) {
    *to = static_cast<T>(value);
  }

  template <class T>
  static RLKERN_INLINE float rounded(float value) {
    return static_cast<float>(static_cast<T>(value));
  }

  // Every thread gets the same bits, so the whole block takes the same branches afterwards.
  template <class Combine>
  static RLKERN_INLINE float reduce(float x, Combine combine) {
    __shared__ float warps[kThreads / 32];
    for (int offset = 16; offset > 0; offset /= 2) x = combine(x, __shfl_xor_sync(~0u, x, offset));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
    for (int i = 1; i < kThreads / 32; ++i) x = combine(x, warps[i]);
    __syncthreads();
    return x;
  }

  static RLKERN_INLINE float sum(float x) {
    return reduce(x, [](float a, float b) { return a + b; });
  }

  static RLKERN_INLINE float max(float x) {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }
};

}  // namespace
}  // namespace rlkern
