// `divergence` of rlkern/kernels/head/distill.py: a thread per pair of rows, in four passes.
// Each leaves its results in the thread's scratch rows, so no exponential or logarithm is repeated.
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
  float top = 0.f, total = 1.f, log_total = 0.f;

  // Fills `powers` with the probabilities times `total`, in whole packs.
  Softmax(const T* logits, int vocab, float inner, float outer, float* powers)
      : row{logits, nullptr, vocab, -1, inner, outer} {
    Floats highest = splat(-INFINITY), pack[kParts], slopes[kParts];
    for (int at = 0; at < vocab; at += kPack) {
      levels(at, pack, slopes);
      for (const Floats& level : pack) highest = Team::larger(level, highest);
    }
    top = Team::max(highest);
    total = summed<1>(vocab, [&](int at, Floats* sums) {
      logprobs(at, pack, slopes);
      RLKERN_UNROLL
      for (Floats& x : pack) sums[0] += x = power(x);
      Team::store(pack, powers + at, kPack);
    })[0];
    log_total = log2f(total);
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
void divergence(const Divergence& job, int64_t r, float* first, float* second) {
  T* const out = static_cast<T*>(job.student) + r * job.stride;
  const Softmax<T> student(out, job.vocab, job.inner, job.outer, first);
  const Softmax<T> teacher(static_cast<const T*>(job.teacher) + r * job.stride, job.vocab,
                           job.teacher_inner, job.teacher_outer, second);
  // The loss is a KL(q || m) + b KL(p || m), where m is q, p or their mixture.
  const float beta = job.beta, a = beta == 1.f ? 1.f : 1.f - beta, b = beta == 0.f ? 1.f : beta;
  const float q_share = 1.f / student.total, p_share = 1.f / teacher.total;
  const auto sums = summed<3>(job.vocab, [=](int at, Floats* sums) {
    Floats log_q[kParts], log_p[kParts], unused[kParts];
    student.logprobs(at, log_q, unused);
    teacher.logprobs(at, log_p, unused);
    RLKERN_UNROLL
    for (int i = 0; i < kParts; ++i, at += Team::kLanes) {
      const Floats q = widen(first + at) * q_share, p = widen(second + at) * p_share;
      const Floats mixed = beta == 0.f ? log_q[i] : beta == 1.f ? log_p[i] : log_bits(a * q + b * p);
      narrow(first + at, beta == 0.f ? q - p : q);
      narrow(second + at, log_q[i] - mixed);
      sums[0] += q * (log_q[i] - mixed);
      sums[1] += p * (log_p[i] - mixed);
      sums[2] -= q * log_q[i];
    }
  });
  job.results[2 * r] = (a * sums[0] + b * sums[1]) * kLn2;
  job.results[2 * r + 1] = sums[2] * kLn2;
  if (job.scale == 0.f) return;

  for (int at = 0; at < job.vocab; at += kPack) {
    Floats grad[kParts], slopes[kParts];
    student.levels(at, grad, slopes);
    RLKERN_UNROLL
    for (int i = 0, column = at; i < kParts; ++i, column += Team::kLanes) {
      grad[i] = widen(first + column) * slopes[i] * job.scale;
      if (beta != 0.f) grad[i] *= (widen(second + column) - sums[0]) * (a * kLn2);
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
  const int64_t width = (job.vocab / kPack + 1) * kPack;
#pragma omp parallel num_threads(threads) if (job.rows * job.vocab > 1 << 13)
  {
    const Scratch scratch(2 * width);
#pragma omp for schedule(guided) nowait
    for (int64_t r = 0; r < job.rows; ++r) row(job, r, scratch.data, scratch.data + width);
  }
}

}  // namespace rlkern
