// `divergence` of rlkern/kernels/head/distill.py: a thread per pair of rows, in four passes.
// Logarithms are in bits until a result is written.
#include <array>

#include "kernels.h"
#include "team.h"

namespace rlkern {
namespace {

constexpr int kParts = Team::kParts, kPack = Team::kPack;
constexpr float kLowest = -1e4f * kLog2e;  // stands for -inf, so that its product with 0 is 0

RLKERN_INLINE Floats splat(float x) { return x - Floats{}; }

RLKERN_INLINE Floats power(Floats bits) { return Team::exp2(Team::larger(splat(kFloor), bits)); }

// x = 2^e f with f near 1, and log f = 2 atanh((f - 1) / (f + 1)).
RLKERN_INLINE Floats log_bits(Floats x) {
  const Ints word = (Ints)Team::larger(splat(1e-37f), x), e = (word - 0x3f3504f3) >> 23;
  const Floats f = (Floats)((Words)word - ((Words)e << 23)), s = (f - 1.f) / (f + 1.f), t = s * s;
  const Floats series = 1.f + t * (1.f / 3 + t * (1.f / 5 + t * (1.f / 7 + t * (1.f / 9))));
  return __builtin_convertvector(e, Floats) + s * series * (2.f * kLog2e);
}

// Adds up what `add(at, sums)` gives for each pack. Two levels keep a long sum's rounding small.
template <size_t kSums, class Add>
RLKERN_INLINE std::array<float, kSums> summed(int vocab, Add add) {
  double totals[kSums] = {};
  for (int at = 0; at < vocab;) {
    Floats sums[kSums] = {};
    for (int packs = 0; packs < 16 && at < vocab; ++packs, at += kPack) add(at, sums);
    for (size_t i = 0; i < kSums; ++i) totals[i] += Team::sum(sums[i]);
  }
  std::array<float, kSums> result;
  for (size_t i = 0; i < kSums; ++i) result[i] = static_cast<float>(totals[i]);
  return result;
}

template <class T>
struct Softmax {
  const Row<Team, T, true> row;
  float top = 0.f, log_total = 0.f;

  Softmax(const T* logits, int vocab, float inner, float outer)
      : row{logits, nullptr, vocab, -1, inner, outer} {
    Floats highest = splat(-INFINITY), pack[kParts], slopes[kParts];
    for (int at = 0; at < vocab; at += kPack) {
      levels(at, pack, slopes);
      for (const Floats& level : pack) highest = Team::larger(level, highest);
    }
    top = Team::max(highest);
    log_total = log2f(summed<1>(vocab, [&](int at, Floats* sums) {
      logprobs(at, pack, slopes);
      for (const Floats& bits : pack) sums[0] += power(bits);
    })[0]);
  }

  RLKERN_INLINE void levels(int at, Floats (&pack)[kParts], Floats (&slopes)[kParts]) const {
    Team::load(pack, row.in + at, row.vocab - at);
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i) slopes[i] = row.inner != 0.f ? row.cap(pack[i]) : splat(1.f);
    if (at + kPack > row.vocab) row.blank(pack, at, -INFINITY);
  }

  RLKERN_INLINE void logprobs(int at, Floats (&pack)[kParts], Floats (&slopes)[kParts]) const {
    levels(at, pack, slopes);
    RLKERN_UNROLL
    for (Floats& x : pack)
      x = Team::larger(splat(kLowest), (x - top) * (row.outer * kLog2e)) - log_total;
  }
};

template <class T>
void divergence(const Divergence& job, int64_t r) {
  T* const out = static_cast<T*>(job.student) + r * job.stride;
  const Softmax<T> student(out, job.vocab, job.inner, job.outer);
  const Softmax<T> teacher(static_cast<const T*>(job.teacher) + r * job.stride, job.vocab,
                           job.teacher_inner, job.teacher_outer);
  // The loss is a KL(q || m) + b KL(p || m), where m is q, p or their mixture.
  const float beta = job.beta, a = beta == 1.f ? 1.f : 1.f - beta, b = beta == 0.f ? 1.f : beta;
  Floats log_q[kParts], log_p[kParts], slopes[kParts], unused[kParts];
  const auto log_m = [&](int i, Floats q, Floats p) __attribute__((always_inline)) {
    return beta == 0.f ? log_q[i] : beta == 1.f ? log_p[i] : log_bits(a * q + b * p);
  };
  const auto sums = summed<3>(job.vocab, [&](int at, Floats* sums) {
    student.logprobs(at, log_q, slopes);
    teacher.logprobs(at, log_p, unused);
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const Floats q = power(log_q[i]), p = power(log_p[i]), mixed = log_m(i, q, p);
      sums[0] += q * (log_q[i] - mixed);
      sums[1] += p * (log_p[i] - mixed);
      sums[2] -= q * log_q[i];
    }
  });
  job.results[2 * r] = (a * sums[0] + b * sums[1]) * kLn2;
  job.results[2 * r + 1] = sums[2] * kLn2;
  if (job.scale == 0.f) return;

  for (int at = 0; at < job.vocab; at += kPack) {
    Floats grad[kParts];
    student.logprobs(at, log_q, slopes);
    teacher.logprobs(at, log_p, unused);
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const Floats q = power(log_q[i]), p = power(log_p[i]);
      grad[i] = beta == 0.f ? q - p : q * (log_q[i] - log_m(i, q, p) - sums[0]) * (a * kLn2);
      grad[i] *= slopes[i] * job.scale;
    }
    Team::store(grad, out + at, job.vocab - at);
  }
}

}  // namespace

template <>
void run<RLKERN_LANES>(const Divergence& job, int threads) {
  const auto row = job.dtype == kFloat32    ? divergence<float>
                   : job.dtype == kBfloat16 ? divergence<Bfloat16>
                                            : divergence<Float16>;
#pragma omp parallel for num_threads(threads) schedule(guided) if (job.rows * job.vocab > 1 << 13)
  for (int64_t r = 0; r < job.rows; ++r) row(job, r);
}

}  // namespace rlkern
