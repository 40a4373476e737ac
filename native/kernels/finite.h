// Whether many tensors hold only finite values, in one pass that only reads.
#pragma once

#include "common.h"

namespace {

// Tasks are equal shares of all the values, end to end.
class FiniteCheck {
 public:
  FiniteCheck(const hs_finite& call, int threads) : call_(call) {
    for (int i = 0; i < call.count; ++i) total_ += call.sizes[i];
    tasks_ = task_count(total_, 4 * kTaskValues, threads);
  }

  int tasks() const { return tasks_; }
  NoScratch scratch(Arena&) const { return {}; }

  void run(int task, NoScratch) const {
    Size begin = total_ * task / tasks_, end = total_ * (task + 1) / tasks_;
    Floats zeros[2] = {};  // NaN from the first value that is not finite
    for (int i = 0; i < call_.count && end > 0; begin -= call_.sizes[i], end -= call_.sizes[i++]) {
      const float* x = call_.tensors[i];
      Size at = max(begin, 0);
      const Size stop = min(end, call_.sizes[i]);
      for (; at + 2 * kLanes <= stop; at += 2 * kLanes) {
        zeros[0] += load(x + at) * 0.f, zeros[1] += load(x + at + kLanes) * 0.f;
      }
      for (; at < stop; at += kLanes) zeros[0] += load(x + at, Lanes(stop - at)) * 0.f;
    }
    if (any(zeros[0] + zeros[1] != 0)) __atomic_store_n(call_.found, 1, __ATOMIC_RELAXED);
  }

 private:
  const hs_finite& call_;
  Size total_ = 0;
  int tasks_;
};

}  // namespace
