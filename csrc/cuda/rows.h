#pragma once

#include "../job.h"

namespace rlkern {

// Returns CUDA's message if the launch failed, else null.
const char* launch_rows(const Job& job, int device, uintptr_t stream);

}  // namespace rlkern
