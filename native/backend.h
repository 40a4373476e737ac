// What each instruction set provides. Arguments arrive already checked.
#pragma once

#include "halfstep.h"

struct Backend {
  int64_t (*packed_bytes)(const hs_conv&);
  int64_t (*workspace_bytes)(const hs_step&, int threads);
  void (*run)(const hs_step&, int threads, char* workspace);
};

extern const Backend avx2_backend, avx512_backend, avx512_vnni_backend;
