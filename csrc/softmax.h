// The row kernels, written once for the host and the device. rlkern/kernels/head/contract.py defines
// their results.
//
//   score         reads a row of V logits
//   exponentiate  the same arithmetic, and writes E = exp(u - shift) over the row
//   gradient      reads a row and writes dLoss/dlogits
//
// A `Team` works on one row: a CPU thread with SIMD lanes, or a CUDA block. It provides
//   Vec, kLanes, kParts      a pack is kParts values of Vec, and covers kLanes * kParts columns
//   first(), step()          the packs that this member owns
//   columns(start)           the column of each lane
//   load, store              a pack, of which only `count` columns may be touched
//   put, rounded, lane       writes one element; the value that it would hold; the first lane
//   larger(a, b)             a > b ? a : b, in each lane
//   exp2, any_above          2^x, exactly 0 at kFloor; a test over the lanes
//   sum, max, leads()        reductions over the team, which are also barriers
//
// Exponents are in bits (base 2) until a result is written.
#pragma once

#include <math.h>

#include "job.h"

#ifdef __CUDACC__
#define RLKERN_INLINE __device__ __forceinline__
#define RLKERN_UNROLL _Pragma("unroll")
#else
#define RLKERN_INLINE inline __attribute__((always_inline))
#define RLKERN_UNROLL _Pragma("GCC unroll 8")
#endif

namespace rlkern {
// Internal linkage, because the CPU build compiles this once per instruction set.
namespace {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kFloor = -127.f;
// A logit this many bits above the target's makes the row shift by its maximum instead.
constexpr float kGap = 44.f;

template <class Team, class T, bool kCapped>
struct Row {
  using Vec = typename Team::Vec;
  static constexpr int kParts = Team::kParts;
  static constexpr int kPack = Team::kLanes * kParts;

  const T* in;
  T* out;
  int vocab, target;
  float inner, outer;

  struct Sums {
    Vec rest, weighted;  // of E and of E log2 E, without the target
  };

  static RLKERN_INLINE Vec splat(float x) { return x - Vec{}; }

  // Keeps NaN, and turns -inf into a number whose product with E is 0.
  static RLKERN_INLINE Vec floored(Vec x) { return Team::larger(splat(kFloor), x); }

  RLKERN_INLINE Vec bits(Vec level, float shift) const {
    return floored((level - shift) * (outer * kLog2e));
  }

  // Applies the softcap's tanh in place and returns its derivative.
  RLKERN_INLINE Vec cap(Vec& z) const {
    if constexpr (kCapped) {
      const Vec x = z * inner, square = x * x;
      const Vec q = Team::exp2(floored((x < 0.f ? x : -x) * (2.f * kLog2e)));
      const Vec r = 1.f / (1.f + q), far = (1.f - q) * r;
      // 1 - q cancels near zero, where the series is exact to fp32.
      const Vec series = -1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835)));
      z = square < 0.0625f ? x + x * square * series : (x < 0.f ? -far : far);
      return 4.f * q * r * r;
    } else {
      return splat(1.f);
    }
  }

  RLKERN_INLINE bool is_edge(int at) const {
    return at + kPack > vocab || static_cast<unsigned>(target - at) < unsigned{kPack};
  }

  // Replaces the target's lane and the lanes past the vocabulary.
  RLKERN_INLINE void blank(Vec (&pack)[kParts], int at, float value) const {
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const auto column = Team::columns(at + i * Team::kLanes);
      pack[i] = ((column == target) | (column >= vocab)) ? splat(value) : pack[i];
    }
  }

  // Adds packs to `sums`, and returns the first one that would pass kGap, which is left as it was.
  template <bool kStore>
  RLKERN_INLINE int sweep(int at, float shift, Sums& sums) const {
    Sums near{};  // two levels keep a long sum's rounding small
    for (int packs = 1; at < vocab; at += Team::step(), ++packs) {
      Vec pack[kParts], slope[kParts], top = splat(kFloor);
      Team::load(pack, in + at, vocab - at);
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) {
        slope[i] = cap(pack[i]);
        pack[i] = bits(pack[i], shift);
      }
      if (is_edge(at)) blank(pack, at, kFloor);
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) top = Team::larger(pack[i], top);
      if (Team::any_above(top, kGap)) break;
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const Vec e = Team::exp2(pack[i]);
        near.rest += e;
        near.weighted += e * pack[i];
        pack[i] = e * slope[i];
      }
      if constexpr (kStore) Team::store(pack, out + at, vocab - at);
      if (packs % 32 == 0) {
        sums = Sums{sums.rest + near.rest, sums.weighted + near.weighted};
        near = Sums{};
      }
    }
    sums = Sums{sums.rest + near.rest, sums.weighted + near.weighted};
    return at;
  }

  RLKERN_INLINE float highest_level(int at) const {
    Vec top = splat(-INFINITY);
    for (; at < vocab; at += Team::step()) {
      Vec pack[kParts];
      Team::load(pack, in + at, vocab - at);
      if (is_edge(at)) blank(pack, at, -INFINITY);
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) top = Team::larger(pack[i], top);
    }
    Vec level = splat(Team::max(top));
    cap(level);
    return Team::lane(level);
  }

  RLKERN_INLINE void rescale(int stop, float factor) const {
    for (int at = Team::first(); at < stop && at < vocab; at += Team::step()) {
      Vec pack[kParts];
      Team::load(pack, out + at, vocab - at);
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) pack[i] = pack[i] * factor * factor;
      Team::store(pack, out + at, vocab - at);
    }
  }

  RLKERN_INLINE void clear() const {
    const Vec zeros[kParts] = {};
    for (int at = Team::first(); at < vocab; at += Team::step())
      Team::store(zeros, out + at, vocab - at);
  }

  RLKERN_INLINE Stats finish(const Sums& sums, float level, float shift, float& rest) const {
    rest = Team::sum(sums.rest);
    const float gap = (level - shift) * outer, at_target = expf(gap), total = rest + at_target;
    const float log_total = gap == 0.f ? log1pf(rest) : logf(total);
    const float mean = (Team::sum(sums.weighted) * kLn2 + (at_target > 0.f ? at_target * gap : 0.f)) / total;
    const float entropy = log_total - mean;
    return {gap - log_total, entropy < 0.f ? 0.f : entropy, shift, total, mean};
  }

  template <bool kStore>
  RLKERN_INLINE Stats score(float picked) const {
    Vec capped = splat(picked);
    const float slope = Team::lane(cap(capped)), level = Team::lane(capped);
    float shift = fmaxf(level, -1e30f), rest;
    Sums sums{};
    const int stop = sweep<kStore>(Team::first(), shift, sums);
    if (Team::max(splat(stop < vocab)) > 0.f) {
      const float top = highest_level(stop);
      const float drop = fmaxf((shift - top) * (outer * kLog2e), 2.f * kFloor);
      // Applied twice, since the whole factor can underflow where its product with E does not.
      const float half = Team::lane(Team::exp2(splat(drop / 2.f)));
      sums = Sums{sums.rest * half * half, (sums.weighted + drop * sums.rest) * half * half};
      if constexpr (kStore) rescale(stop, half);
      shift = top;
      sweep<kStore>(stop, shift, sums);
    }
    Stats stats = finish(sums, level, shift, rest);
    if constexpr (kStore) {
      const float at_target = -rest * slope, rounded = Team::template rounded<T>(at_target);
      if (Team::leads()) Team::put(out + target, at_target);
      if (at_target < -1e-30f) stats.total *= rounded / at_target;
    } else if (stats.mean > 64.f * stats.entropy) {
      // The entropy is a small difference of large terms. About the log-sum-exp it is not.
      const float logprob = stats.logprob;
      shift += logf(stats.total) / outer;
      sums = Sums{};
      sweep<false>(Team::first(), shift, sums);
      stats = finish(sums, level, shift, rest);
      stats.logprob = logprob;
    }
    return stats;
  }

  RLKERN_INLINE void gradient(float picked, Stats stats, float logprob_grad, float entropy_grad) const {
    const float gain = kCapped ? inner * outer : outer;
    const float g = logprob_grad * gain, h = entropy_grad * gain;
    const float constant = (h * stats.mean - g) / stats.total, linear = -h * kLn2 / stats.total;

    Vec level = splat(picked);
    const float slope = Team::lane(cap(level));
    const float gap = Team::lane(bits(level, stats.shift)) * kLn2;
    const float at_target =
        slope * (-g * expm1f(stats.logprob) - h * expf(stats.logprob) * (gap - stats.mean));

    for (int at = Team::first(); at < vocab; at += Team::step()) {
      Vec pack[kParts];
      Team::load(pack, in + at, vocab - at);
      RLKERN_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const Vec slopes = cap(pack[i]), d = bits(pack[i], stats.shift);
        pack[i] = Team::exp2(d) * (constant + linear * d) * slopes;
      }
      if (is_edge(at)) blank(pack, at, at_target);
      Team::store(pack, out + at, vocab - at);
    }
  }
};

template <class Team, class T, bool kCapped, Op kOp>
RLKERN_INLINE void run_row(const Job& job, int64_t r) {
  const int64_t target = job.targets[r];
  const int64_t start = r / job.length * job.batch_stride + r % job.length * job.row_stride;
  const Row<Team, T, kCapped> row{static_cast<const T*>(job.logits) + start,
                                  static_cast<T*>(job.out) + r * job.out_stride,
                                  job.vocab, static_cast<int>(target), job.inner, job.outer};
  Stats stats{0.f, 0.f, 0.f, 1.f, 0.f};
  if (target < 0 || target >= job.vocab) {
    if constexpr (kOp != kScore) row.clear();
  } else if constexpr (kOp == kGradient) {
    row.gradient(job.picked[r], job.stats[r], job.logprob_grad[r], job.entropy_grad[r]);
  } else {
    stats = row.template score<kOp == kExponentiate>(job.picked[r]);
  }
  if (kOp != kGradient && Team::leads()) job.stats[r] = stats;
}

// Calls Launcher::launch<T, kCapped, kOp>(job, extra) with the job's own type, softcap and op.
template <class Launcher, class T, bool kCapped, class Extra>
void dispatch_op(const Job& job, Extra extra) {
  if (job.op == kScore) Launcher::template launch<T, kCapped, kScore>(job, extra);
  else if (job.op == kExponentiate) Launcher::template launch<T, kCapped, kExponentiate>(job, extra);
  else Launcher::template launch<T, kCapped, kGradient>(job, extra);
}

template <class Launcher, class T, class Extra>
void dispatch_cap(const Job& job, Extra extra) {
  if (job.inner != 0.f) dispatch_op<Launcher, T, true>(job, extra);
  else dispatch_op<Launcher, T, false>(job, extra);
}

template <class Launcher, class Bfloat16, class Float16, class Extra>
void dispatch(const Job& job, Extra extra) {
  if (job.dtype == kFloat32) dispatch_cap<Launcher, float>(job, extra);
  else if (job.dtype == kBfloat16) dispatch_cap<Launcher, Bfloat16>(job, extra);
  else dispatch_cap<Launcher, Float16>(job, extra);
}

}  // namespace
}  // namespace rlkern
