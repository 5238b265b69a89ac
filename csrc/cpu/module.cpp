// rlkern._cpu: picks the instruction set at run time.
#include <sys/mman.h>

#include "../bind.h"
#include "rows.h"

namespace {

int widest_lanes() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 4;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 16 : 8;
#else
  return 4;
#endif
}

void run(const rlkern::Job& job, int threads, int lanes) {
  if (lanes > widest_lanes()) throw pybind11::value_error("this CPU has no such vector width");
#if defined(__x86_64__)
  if (lanes == 16) return rlkern::run_rows<16>(job, threads);
  if (lanes == 8) return rlkern::run_rows<8>(job, threads);
#endif
  rlkern::run_rows<4>(job, threads);
}

// Asks for 2 MiB pages inside a fresh buffer, which makes first touching it several times cheaper.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kMask = (1 << 21) - 1;
  const uintptr_t start = (address + kMask) & ~kMask, stop = (address + bytes) & ~kMask;
  if (stop > start) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  rlkern::bind_job(module);
  module.attr("lanes") = widest_lanes();
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("run", &run, pybind11::call_guard<pybind11::gil_scoped_release>());
}
