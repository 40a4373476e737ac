#include "avx512.h"
// The kernels need the primitives first.
#include "../kernels/dispatch.h"

const Backend avx512_backend = {packed_bytes, workspace_bytes, run};
