// rlkern._cpu: picks the instruction set at run time.
#include <sys/mman.h>

#include <tuple>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "../bind.h"
#include "kernels.h"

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

template <class Job>
void run(const Job& job, int threads, int lanes) {
  if (lanes > widest_lanes()) throw pybind11::value_error("this CPU has no such vector width");
#if defined(__x86_64__)
  if (lanes == 16) return rlkern::run<16>(job, threads);
  if (lanes == 8) return rlkern::run<8>(job, threads);
#endif
  rlkern::run<4>(job, threads);
}

// Asks for 2 MiB pages inside a fresh buffer, which makes first touching it several times cheaper.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kMask = (1 << 21) - 1;
  const uintptr_t start = (address + kMask) & ~kMask, stop = (address + bytes) & ~kMask;
  if (stop > start) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

// Stops malloc from returning memory to the system, so that each step does not fault it in again.
void keep_freed_memory() {
#if defined(__GLIBC__)
  mallopt(M_MMAP_THRESHOLD, 1 << 25);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void divergence(int dtype, int64_t rows, int vocab, uintptr_t student, uintptr_t teacher,
                int64_t stride, uintptr_t results, float inner, float outer, float teacher_inner,
                float teacher_outer, float beta, float scale, int threads, int lanes) {
  run(rlkern::Divergence{dtype, rows, vocab, at<void>(student), at<void>(teacher), stride,
                         at<float>(results), inner, outer, teacher_inner, teacher_outer, beta,
                         scale},
      threads, lanes);
}

void matmul(uintptr_t x, uintptr_t weight, uintptr_t out, int64_t rows, int64_t inputs,
            int64_t outputs, int threads, int lanes) {
  run(rlkern::Matmul{at<float>(x), at<float>(weight), at<float>(out), rows, inputs, outputs},
      threads, lanes);
}

void rms_norm(uintptr_t x, uintptr_t weight, uintptr_t out, int64_t rows, int64_t size, float eps,
              int lanes) {
  run(rlkern::Norm{at<float>(x), at<float>(weight), at<float>(out), rows, size, eps}, 1, lanes);
}

using Strided = std::tuple<uintptr_t, int64_t, int64_t>;

rlkern::Heads heads_at(const Strided& tensor) {
  return {at<float>(std::get<0>(tensor)), std::get<1>(tensor), std::get<2>(tensor)};
}

void attend(Strided q, Strided k, Strided v, uintptr_t keys, uintptr_t values, uintptr_t table,
            uintptr_t lines, uintptr_t positions, uintptr_t sinks, uintptr_t out, int64_t rows,
            int64_t heads, int64_t key_heads, int64_t depth, int64_t width, int64_t window,
            int64_t chunk, float scale, float softcap, int threads, int lanes) {
  run(rlkern::Paged{heads_at(q), heads_at(k), heads_at(v), at<float>(keys), at<float>(values),
                    at<int32_t>(table), at<int64_t>(lines), at<int64_t>(positions),
                    at<float>(sinks), at<float>(out), rows, heads, key_heads, depth, width, window,
                    chunk, scale, softcap},
      threads, lanes);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  rlkern::bind_job(module);
  module.attr("lanes") = widest_lanes();
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("keep_freed_memory", &keep_freed_memory);
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def("run", &run<rlkern::Job>, Unlocked());
  module.def("divergence", &divergence, Unlocked());
  module.def("matmul", &matmul, Unlocked());
  module.def("rms_norm", &rms_norm, Unlocked());
  module.def("attend", &attend, Unlocked());
}
