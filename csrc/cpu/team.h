// Vectors of RLKERN_LANES floats. Everything has internal linkage, since each width is compiled apart.
#pragma once

#include <cstring>
#include <new>

#include "../softmax.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace rlkern {
namespace {

typedef float Floats __attribute__((vector_size(4 * RLKERN_LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * RLKERN_LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * RLKERN_LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * RLKERN_LANES)));

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Not std::vector, whose functions the linker could take from a wider instruction set's build.
struct Scratch {
  explicit Scratch(int64_t floats) : data(new (kLine) float[floats]) {}
  ~Scratch() { operator delete[](data, kLine); }
  static constexpr std::align_val_t kLine{64};  // no vector straddles two cache lines
  float* data;
};

template <class To, class From>
RLKERN_INLINE To read(const From* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

RLKERN_INLINE Words read_halves(const void* from) {
#if defined(__AVX2__) && RLKERN_LANES == 8
  // GCC 12 splits the generic conversion into four instructions.
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Halves>(from), Words);
#endif
}

RLKERN_INLINE void write_halves(void* to, Words words) {
  const Halves halves = __builtin_convertvector(words, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

RLKERN_INLINE Floats widen(const float* from) { return read<Floats>(from); }

RLKERN_INLINE Floats widen(const Bfloat16* from) { return (Floats)(read_halves(from) << 16); }

RLKERN_INLINE Floats widen(const Float16* from) {
  const Words half = read_halves(from), body = (half & 0x7fff) << 13;
  const Words finite = (Words)((Floats)body * 0x1p112f);
  return (Floats)((half & 0x8000) << 16 | (body >= 0x0f800000 ? body | 0x7f800000 : finite));
}

RLKERN_INLINE void narrow(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

RLKERN_INLINE void narrow(Bfloat16* to, Floats x) {
  const Words word = (Words)x, nearest_even = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  write_halves(to, x == x ? nearest_even : Words{} + 0x7fc0);
}

RLKERN_INLINE void narrow(Float16* to, Floats x) {
  const Words word = (Words)x, body = word & 0x7fffffff;
  const Words normal = (body - (112u << 23) + 0xfff + (body >> 13 & 1)) >> 13;
  // Adding one half lines a subnormal's bits up with the end of the word, rounded.
  const Words subnormal = (Words)((Floats)body + 0.5f) - 0x3f000000;
  const Words special = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = body >= 0x47800000 ? special : (body < 0x38800000 ? subnormal : normal);
  write_halves(to, half | (word >> 16 & 0x8000));
}

struct Team {
  using Vec = Floats;
  static constexpr int kLanes = RLKERN_LANES, kParts = 4, kPack = kLanes * kParts;

  static RLKERN_INLINE int first() { return 0; }
  static RLKERN_INLINE int step() { return kPack; }
  static RLKERN_INLINE bool leads() { return true; }
  static RLKERN_INLINE float lane(Vec x) { return x[0]; }

  static RLKERN_INLINE Ints columns(int start) {
    static constexpr int32_t kOrder[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(kOrder) + start;
  }

  template <class T>
  static RLKERN_INLINE void load(Vec (&pack)[kParts], const T* from, int count) {
    T tail[kPack];
    if (__builtin_expect(count < kPack, 0)) {
      std::memset(tail, 0, sizeof tail);
      from = static_cast<const T*>(std::memcpy(tail, from, count * sizeof(T)));
    }
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i) pack[i] = widen(from + i * kLanes);
  }

  template <class T>
  static RLKERN_INLINE void store(const Vec (&pack)[kParts], T* to, int count) {
    T tail[kPack];
    T* whole = count < kPack ? tail : to;
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i) narrow(whole + i * kLanes, pack[i]);
    if (__builtin_expect(count < kPack, 0)) std::memcpy(to, tail, count * sizeof(T));
  }

  template <class T>
  static RLKERN_INLINE void put(T* to, float value) {
    const Vec pack[kParts] = {value - Vec{}};
    store(pack, to, 1);
  }

  template <class T>
  static RLKERN_INLINE float rounded(float value) {
    T lanes[kLanes];
    narrow(lanes, value - Vec{});
    return widen(lanes)[0];
  }

  static RLKERN_INLINE Vec exp2(Vec x) {
    // The sum's low bits hold round(x) + 127, which is the exponent field of 2^round(x).
    constexpr float kRound = 0x1.8p23f + 127.f;
    const Vec rounded = x + kRound, f = x - (rounded - kRound);
    // The series of 2^f, good to 1.7e-7 for |f| <= 1/2.
    Vec p = f * 1.5403530e-4f + 1.3333558e-3f;
    p = ((((p * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f) * f + kLn2) * f + 1.f;
    return p * (Vec)((Words)rounded << 23);
  }

  static RLKERN_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX2__) && RLKERN_LANES == 8
    return _mm256_max_ps(a, b);  // GCC would compare and blend
#else
    return a > b ? a : b;
#endif
  }

  static RLKERN_INLINE bool any_above(Vec x, float limit) {
#if defined(__AVX512F__) && RLKERN_LANES == 16
    return _mm512_cmp_ps_mask(x, _mm512_set1_ps(limit), _CMP_GT_OQ);
#elif defined(__AVX2__) && RLKERN_LANES == 8
    return _mm256_movemask_ps((Vec)(x > limit));
#else
    return max(x) > limit;
#endif
  }

  static RLKERN_INLINE float sum(Vec x) {
    float total = x[0];
    for (int i = 1; i < kLanes; ++i) total += x[i];
    return total;
  }

  static RLKERN_INLINE float max(Vec x) {
    float top = x[0];
    for (int i = 1; i < kLanes; ++i) top = x[i] > top ? x[i] : top;
    return top;
  }
};

}  // namespace
}  // namespace rlkern
