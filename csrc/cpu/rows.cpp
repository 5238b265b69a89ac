// softmax.h on the CPU: a thread per row.
#include "kernels.h"
#include "team.h"

namespace rlkern {
namespace {

struct Launcher {
  template <class T, bool kCapped, Op kOp>
  static void launch(const Job& job, int threads) {
#pragma omp parallel for num_threads(threads) schedule(guided) if (job.rows * job.vocab > 1 << 15)
    for (int64_t r = 0; r < job.rows; ++r) run_row<Team, T, kCapped, kOp>(job, r);
  }
};

}  // namespace

template <>
void run<RLKERN_LANES>(const Job& job, int threads) {
  dispatch<Launcher, Bfloat16, Float16>(job, threads);
}

}  // namespace rlkern
