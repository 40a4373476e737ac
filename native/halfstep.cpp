// Checks arguments and picks the instruction set. Built for the baseline CPU.
#include <cpuid.h>
#include <unistd.h>

#include "backend.h"
#include "team.h"

// One row for each instruction set, the fastest last: its name, the back end that its file in isa/
// defines, its Multiplier, and whether this CPU can run it.
// clang-format off
#define HS_ISAS(ROW)                                                                              \
  ROW("avx2",            avx2_backend,   kPlain,  has_avx2())                                     \
  ROW("avx2-vnni",       avx2_backend,   kVnni,   has_avx2() && kBuildsAvxVnni && has_avx_vnni()) \
  ROW("avx512",          avx512_backend, kPlain,  has_avx512())                                   \
  ROW("avx512-vnni",     avx512_backend, kVnni,   has_avx512_vnni())                              \
  ROW("avx512-vnni-zen", avx512_backend, kFolded, has_avx512_vnni() && __builtin_cpu_is("amd"))
// clang-format on

#define HS_DECLARE(name, backend, multiplier, supported) extern const Backend backend;
HS_ISAS(HS_DECLARE)

namespace {

// Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

// Asked once: in a virtual machine CPUID takes as long as a small layer.
bool has_avx_vnni() {
  static const bool found = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
  }();
  return found;
}

struct Isa {
  const char* name;
  const Backend* backend;
  Multiplier multiplier;
  bool (*supported)();
};

#define HS_ENTRY(name, backend, multiplier, supported) \
  {name, &backend, Multiplier::multiplier, [] { return supported; }},
constexpr Isa kIsas[] = {HS_ISAS(HS_ENTRY)};
constexpr int32_t kIsaCount = sizeof kIsas / sizeof *kIsas;

// The blocking was tuned from Zen 3's caches to Zen 5's. Any other counts as the nearest of those.
Cores cores_for(const hs_context& context) {
  const auto within = [](long value, int low, int high) {
    return value < low ? low : value > high ? high : int(value);
  };
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long first = sysconf(_SC_LEVEL1_DCACHE_SIZE),
                    second = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  const long first = 0, second = 0;
#endif
  return {within(context.threads, 1, kMostThreads), kIsas[context.isa].multiplier,
          within(first, 32 << 10, 48 << 10), within(second, 512 << 10, 1 << 20)};
}

bool valid(const hs_activation& activation) {
  return activation.function >= HS_LINEAR && activation.function <= HS_GELU_ERF;
}

bool valid(const hs_image& image) {
  return (image.type == HS_FLOAT32 || image.type == HS_FLOAT16) && image.batch > 0 &&
         image.height > 0 && image.width > 0 && image.channels > 0 &&
         image.pitch >= image.channels &&
         int64_t{image.batch} * image.height * image.width <= INT32_MAX / 2;
}

bool valid(const hs_window& window) {
  for (int axis = 0; axis < 2; ++axis) {
    if (window.kernel[axis] < 1 || window.stride[axis] < 1 || window.dilation[axis] < 1 ||
        window.padding[axis] < 0 || window.extra[axis] < 0) {
      return false;
    }
  }
  return true;
}

bool alike(const hs_image& a, const hs_image& b) {
  return valid(a) && a.batch == b.batch && a.height == b.height && a.width == b.width &&
         a.channels == b.channels;
}

bool twin(const hs_image& a, const hs_image& b) { return alike(a, b) && a.type == b.type; }

bool both(const int32_t (&pair)[2], int value) { return pair[0] == value && pair[1] == value; }

// `x` is the convolution's operand and `y` its result, whichever way the data flows.
hs_status check_geometry(const hs_image& x, const hs_image& y, const hs_window& window, int groups,
                         int algorithm, bool forward = false) {
  if (!valid(x) || !valid(y)) return HS_BAD_IMAGE;
  if (!valid(window)) return HS_BAD_WINDOW;
  if (groups < 1 || x.channels % groups || y.channels % groups || x.batch != y.batch) {
    return HS_BAD_SHAPES;
  }
  if (result_size(window, 0, x.height) != y.height || result_size(window, 1, x.width) != y.width) {
    return HS_BAD_SHAPES;
  }
  bool fits = algorithm == HS_DIRECT;
  if (algorithm == HS_WINOGRAD_2 || algorithm == HS_WINOGRAD_4) {
    fits = both(window.kernel, 3) && both(window.dilation, 1) &&
           (both(window.stride, 1) || (forward && both(window.stride, 2)));
  } else if (algorithm == HS_NARROW) {
    fits = groups == 1 && both(window.dilation, 1);
  } else if (algorithm == HS_DEPTHWISE) {
    const int group = x.channels / groups;
    const bool small =
        forward && 8 % group == 0 && is_usual_square(window) && window.kernel[0] == 3;
    fits = x.channels == y.channels && (group == 1 || small);
  }
  return fits ? HS_OK : HS_BAD_ALGORITHM;
}

hs_status check_geometry(const hs_conv& c) {
  if (c.planar && c.algorithm != HS_NARROW) return HS_BAD_ALGORITHM;
  if (!valid(c.window)) return HS_BAD_WINDOW;
  const hs_image result = unpooled(c);
  if (c.pooled) {
    const auto halves = [](int half, int whole) {
      return half > 0 && (half == whole / 2 || half == (whole + 1) / 2);
    };
    if (!halves(c.output.height, result.height) || !halves(c.output.width, result.width))
      return HS_BAD_SHAPES;
    const bool tiled = c.algorithm == HS_WINOGRAD_2 || c.algorithm == HS_WINOGRAD_4;
    const bool by_line = c.algorithm == HS_NARROW && !both(c.window.kernel, 1);
    if (!(tiled || by_line) || c.transposed || c.residual.data) return HS_BAD_ALGORITHM;
  }
  if (!c.transposed) return check_geometry(c.input, result, c.window, c.groups, c.algorithm, true);
  if (c.algorithm == HS_NARROW && !is_pointwise(c.window)) return HS_BAD_ALGORITHM;
  return check_geometry(c.output, c.input, c.window, c.groups, c.algorithm);
}

hs_status check_all_but_pointers(const hs_conv& c) {
  if (!valid(c.activation) || !valid(c.after)) return HS_BAD_ACTIVATION;
  if (c.slopes && (c.activation.function != HS_LEAKY || c.pooled)) return HS_BAD_ACTIVATION;
  if (c.residual.data && !twin(c.residual, c.output)) return HS_BAD_SHAPES;
  if (c.after.function != HS_LINEAR && (c.after.function != HS_LEAKY || !c.residual.data)) {
    return HS_BAD_OPERATION;
  }
  return check_geometry(c);
}

hs_status check(const hs_conv& c, bool packing) {
  if (packing ? !c.weights || !c.packed
              : !c.input.data || !c.output.data || (!c.weights && !c.packed)) {
    return HS_MISSING_POINTER;
  }
  return check_all_but_pointers(c);
}

hs_status check(const hs_bottleneck& b) {
  const hs_conv* const stages[] = {&b.expand, &b.depthwise, &b.squeeze, &b.excite, &b.project};
  const bool gated = b.squeeze.packed;
  const int algorithm = gated ? HS_DIRECT : (b.expand.packed ? b.expand : b.project).algorithm;
  if (!b.depthwise.packed || gated != !!b.excite.packed || (gated && !b.project.packed)) {
    return HS_MISSING_POINTER;
  }
  hs_image means = b.depthwise.output;
  means.height = means.width = 1;
  if (gated && !(alike(b.squeeze.input, means) && alike(b.excite.output, means))) {
    return HS_BAD_SHAPES;
  }
  const hs_conv* last = nullptr;
  for (const hs_conv* stage : stages) {
    if (!stage->packed) continue;
    if (const hs_status status = check_all_but_pointers(*stage)) return status;
    const bool fits =
        stage == &b.depthwise
            ? stage->algorithm == HS_DEPTHWISE && is_usual_square(stage->window)
            : stage->algorithm == algorithm && is_pointwise(stage->window) && stage->groups == 1;
    if (!fits || stage->transposed || stage->planar || stage->pooled) return HS_BAD_ALGORITHM;
    if (!last && !stage->input.data) return HS_MISSING_POINTER;
    if (last && last->residual.data) return HS_BAD_SHAPES;
    const hs_conv* source = stage == &b.project ? &b.depthwise : last;
    if (source && stage != &b.squeeze && !alike(source->output, stage->input)) return HS_BAD_SHAPES;
    last = stage;
  }
  return last->output.data ? HS_OK : HS_MISSING_POINTER;
}

hs_status check(const hs_weight_grad& g) {
  if (!g.input.data || !g.gradient.data || !g.result) return HS_MISSING_POINTER;
  return check_geometry(g.input, g.gradient, g.window, g.groups, g.algorithm);
}

hs_status check(const hs_pool& p, bool backward) {
  if (!p.input.data || !p.output.data || (backward && !p.choices)) return HS_MISSING_POINTER;
  if (p.choices && (p.mean || p.window.kernel[0] * p.window.kernel[1] > 256)) return HS_BAD_WINDOW;
  if (!valid(p.input) || !valid(p.output)) return HS_BAD_IMAGE;
  if (!valid(p.window) || !both(p.window.dilation, 1)) return HS_BAD_WINDOW;
  const bool fits = p.input.batch == p.output.batch && p.input.channels == p.output.channels;
  return fits ? HS_OK : HS_BAD_SHAPES;
}

hs_status check(const hs_resample& r) {
  if (!r.input.data || !r.output.data || !r.rows || !r.columns) return HS_MISSING_POINTER;
  if (!valid(r.input) || !valid(r.output)) return HS_BAD_IMAGE;
  const bool fits = r.input.batch == r.output.batch && r.input.channels == r.output.channels;
  return fits && r.row_taps > 0 && r.column_taps > 0 ? HS_OK : HS_BAD_SHAPES;
}

int rows(const hs_tensor& t) { return t.sizes[HS_RANK - 2]; }
int columns(const hs_tensor& t) { return t.sizes[HS_RANK - 1]; }

// Whether `t` has the stack of `model`, and matrices of this size.
bool fits(const hs_tensor& t, const hs_tensor& model, int height, int width) {
  for (int axis = 0; axis < HS_RANK - 2; ++axis) {
    if (t.sizes[axis] < 1 || t.sizes[axis] != model.sizes[axis]) return false;
  }
  return t.data && (t.type == HS_FLOAT32 || t.type == HS_FLOAT16) && height > 0 && width > 0 &&
         rows(t) == height && columns(t) == width;
}

bool alike(const hs_tensor& t, const hs_tensor& model) {
  return fits(t, model, rows(model), columns(model));
}

hs_status shapes(bool agree) { return agree ? HS_OK : HS_BAD_SHAPES; }

hs_status check(const hs_elementwise& e) {
  if (!valid(e.activation)) return HS_BAD_ACTIVATION;
  if (e.function < HS_COPY || e.function > HS_FLOOR) return HS_BAD_OPERATION;
  return shapes(alike(e.output, e.left) && alike(e.left, e.output) &&
                (!e.right.data || alike(e.right, e.output)) &&
                (!e.addend.data || alike(e.addend, e.output)));
}

hs_status check(const hs_reduce& r) {
  if (r.function != HS_SUM && r.function != HS_MAX && r.function != HS_MIN) return HS_BAD_OPERATION;
  return shapes(alike(r.input, r.input) && fits(r.output, r.input, 1, columns(r.input)) &&
                (!r.centre.data || alike(r.centre, r.output)));
}

hs_status check(const hs_softmax& s) {
  return shapes(alike(s.input, s.output) && alike(s.output, s.input));
}

hs_status check(const hs_layer_norm& n) {
  if (!n.weight || !n.bias) return HS_MISSING_POINTER;
  return shapes(alike(n.input, n.output) && alike(n.output, n.input));
}

hs_status check(const hs_matmul& m) {
  const hs_tensor& y = m.output;
  return shapes(alike(y, y) && fits(m.left, y, rows(y), rows(m.right)) &&
                fits(m.right, y, columns(m.left), columns(y)));
}

hs_status check(const hs_attention& a) {
  const hs_tensor& y = a.output;
  const int keys = rows(a.key), depth = columns(a.key);
  return shapes(alike(y, y) && fits(a.query, y, rows(y), depth) && fits(a.key, y, keys, depth) &&
                fits(a.value, y, keys, columns(y)) &&
                (!a.mask.data || fits(a.mask, y, rows(y), keys)));
}

hs_status check(const hs_norm& n, int operation) {
  const bool statistics = operation == HS_NORM_STATISTICS;
  const bool backward = operation == HS_NORM_SUMS || operation == HS_NORM_BACKWARD;
  const bool writes = operation == HS_NORM || operation == HS_NORM_BACKWARD;
  if (!n.input.data || !n.mean || !n.variance || (!statistics && (!n.weight || !n.bias)) ||
      (writes && !n.output.data) ||
      (backward && (!n.gradient.data || !n.weight_grad || !n.bias_grad))) {
    return HS_MISSING_POINTER;
  }
  if (!valid(n.input)) return HS_BAD_IMAGE;
  if (!valid(n.activation) || (n.after.function != HS_LINEAR && n.after.function != HS_LEAKY)) {
    return HS_BAD_ACTIVATION;
  }
  if (n.pool.choices) {
    if (const hs_status status = check(n.pool, true)) return status;
    if (operation != HS_NORM_BACKWARD || !alike(n.pool.input, n.input)) return HS_BAD_SHAPES;
  }
  if (writes && !alike(n.output, n.input)) return HS_BAD_SHAPES;
  if (backward && !alike(n.gradient, n.pool.choices ? n.pool.output : n.input))
    return HS_BAD_SHAPES;
  if (n.copy.data && !alike(n.copy, n.input)) return HS_BAD_SHAPES;
  if (n.residual.data && (backward || !alike(n.residual, n.input))) return HS_BAD_SHAPES;
  if (n.group > 1 && n.input.channels % n.group) return HS_BAD_SHAPES;
  const bool typed = (!backward || n.gradient.type == HS_FLOAT32 || n.input.type == HS_FLOAT16) &&
                     (operation != HS_NORM_BACKWARD || n.output.type == n.gradient.type) &&
                     (!n.standardized || (n.input.type == HS_FLOAT16 && !statistics)) &&
                     (!n.copy.data || (n.copy.type == HS_FLOAT16 && n.input.type == HS_FLOAT32));
  return typed ? HS_OK : HS_BAD_IMAGE;
}

hs_status check(const hs_attention_grad& g) {
  const hs_attention& a = g.attention;
  if (const hs_status status = check(a)) return status;
  return shapes(!a.mask.data && alike(g.query, a.query) && alike(g.key, a.key) &&
                alike(g.value, a.value));
}

hs_status check(const hs_channel_sums& s) {
  if (!s.input.data || !s.result) return HS_MISSING_POINTER;
  return shapes(valid(s.input) && (!s.factor.data || alike(s.factor, s.input)));
}

hs_status check(const hs_layer_norm_grad& g) {
  if (!g.input.data || !g.gradient.data || !g.output.data || !g.weight || !g.sums) {
    return HS_MISSING_POINTER;
  }
  if (g.gradient.type != HS_FLOAT32) return HS_BAD_IMAGE;
  return shapes(alike(g.input, g.gradient) && alike(g.gradient, g.input) &&
                twin(g.output, g.gradient) && (!g.addend.data || twin(g.addend, g.gradient)));
}

hs_status check(const hs_running_statistics& r) {
  const bool given = r.running_mean && r.running_variance && r.mean && r.variance && r.momentum;
  return given ? HS_OK : HS_MISSING_POINTER;
}

hs_status check(const hs_finite& f) {
  return f.tensors && f.sizes && f.found ? HS_OK : HS_MISSING_POINTER;
}

hs_status check(const hs_save& s, bool backward) {
  if (!s.input || !s.saved || (backward ? !s.output : !s.peak)) return HS_MISSING_POINTER;
  return s.count > 0 ? HS_OK : HS_BAD_SHAPES;
}

hs_status check(const hs_step& step) {
  if (!step.arguments) return HS_MISSING_POINTER;
  switch (step.operation) {
    case HS_PACK:
    case HS_CONVOLVE:
      return check(*static_cast<const hs_conv*>(step.arguments), step.operation == HS_PACK);
    case HS_BOTTLENECK:
      return check(*static_cast<const hs_bottleneck*>(step.arguments));
    case HS_WEIGHT_GRAD:
      return check(*static_cast<const hs_weight_grad*>(step.arguments));
    case HS_POOL:
    case HS_POOL_BACKWARD:
      return check(*static_cast<const hs_pool*>(step.arguments), step.operation != HS_POOL);
    case HS_RESAMPLE:
      return check(*static_cast<const hs_resample*>(step.arguments));
    case HS_ELEMENTWISE:
      return check(*static_cast<const hs_elementwise*>(step.arguments));
    case HS_REDUCE:
      return check(*static_cast<const hs_reduce*>(step.arguments));
    case HS_SOFTMAX:
      return check(*static_cast<const hs_softmax*>(step.arguments));
    case HS_LAYER_NORM:
      return check(*static_cast<const hs_layer_norm*>(step.arguments));
    case HS_MATMUL:
      return check(*static_cast<const hs_matmul*>(step.arguments));
    case HS_ATTENTION:
      return check(*static_cast<const hs_attention*>(step.arguments));
    case HS_NORM_STATISTICS:
    case HS_NORM:
    case HS_NORM_SUMS:
    case HS_NORM_BACKWARD:
      return check(*static_cast<const hs_norm*>(step.arguments), step.operation);
    case HS_SAVE:
    case HS_RELU_BACKWARD:
      return check(*static_cast<const hs_save*>(step.arguments), step.operation != HS_SAVE);
    case HS_ATTENTION_GRAD:
      return check(*static_cast<const hs_attention_grad*>(step.arguments));
    case HS_CHANNEL_SUMS:
      return check(*static_cast<const hs_channel_sums*>(step.arguments));
    case HS_LAYER_NORM_GRAD:
      return check(*static_cast<const hs_layer_norm_grad*>(step.arguments));
    case HS_FINITE:
      return check(*static_cast<const hs_finite*>(step.arguments));
    case HS_RUNNING_STATISTICS:
      return check(*static_cast<const hs_running_statistics*>(step.arguments));
    default:
      return HS_BAD_OPERATION;
  }
}

}  // namespace

int32_t hs_version() { return HS_VERSION; }

const char* hs_isa_name(int32_t isa) {
  return isa >= 0 && isa < kIsaCount ? kIsas[isa].name : nullptr;
}

int32_t hs_supports(int32_t isa) { return hs_isa_name(isa) && kIsas[isa].supported(); }

int64_t hs_packed_bytes(int32_t isa, const hs_conv* conv) {
  if (!hs_supports(isa)) return HS_BAD_ISA;
  if (const hs_status status = check_geometry(*conv)) return status;
  return kIsas[isa].backend->packed_bytes(*conv);
}

void hs_share(int32_t threads, int32_t count, void (*work)(int32_t)) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int32_t i = 0; i < count; ++i) work(i);
}

int64_t hs_run(const hs_context* context, const hs_step* steps, int32_t count) {
  if (!hs_supports(context->isa)) return HS_BAD_ISA;
  const Backend* backend = kIsas[context->isa].backend;
  const Cores cores = cores_for(*context);
  Demand most{0, 0};
  for (int i = 0; i < count; ++i) {
    if (const hs_status status = check(steps[i])) return status;
    const Demand demand = backend->demand(steps[i], cores);
    if (demand.shared > most.shared) most.shared = demand.shared;
    if (demand.scratch > most.scratch) most.scratch = demand.scratch;
  }
  const int64_t scratch = most.scratch * cores.threads;
  if (scratch + most.shared > context->workspace_bytes) return scratch + most.shared;
  char* const base = static_cast<char*>(context->workspace);
  const auto run = [&](int step) {
    backend->run(steps[step], cores, {base + scratch, base, most.scratch});
  };
  with_team(
      *context, count, [](const void* job, int step) { (*static_cast<decltype(&run)>(job))(step); },
      &run);
  return HS_OK;
}
