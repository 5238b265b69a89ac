#pragma once

#include "../job.h"

namespace rlkern {

template <int kLanes>
void run_rows(const Job& job, int threads);

template <> void run_rows<4>(const Job&, int);
template <> void run_rows<8>(const Job&, int);
template <> void run_rows<16>(const Job&, int);

}  // namespace rlkern
