// The C interface of Halfstep's CPU kernels. Callers own all memory.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HS_API __attribute__((visibility("default")))

enum hs_type { HS_FLOAT32, HS_FLOAT16 };

enum hs_function {
  HS_LINEAR,
  HS_LEAKY,
  HS_RELU6,
  HS_LOGISTIC,
  HS_SWISH,
  HS_MISH,
  HS_HARDSWISH,
  HS_HARDSIGMOID,
  HS_TANH,
  HS_GELU,  // by tanh
  HS_GELU_ERF,
};

enum hs_algorithm {
  HS_DIRECT,      // int16; any convolution
  HS_WINOGRAD_2,  // int16; 3x3 in 2x2 tiles, with a stride of 1 or, forward, 2
  HS_WINOGRAD_4,  // the same in 4x4 tiles
  HS_NARROW,      // FP32; one group, no dilation, and transposed only if pointwise
  HS_DEPTHWISE,   // FP32; one filter for each channel, or forward and 3x3 in groups of 2, 4 or 8
};

enum hs_status {
  HS_OK = 0,
  HS_BAD_ISA = -1,
  HS_BAD_OPERATION = -2,
  HS_BAD_IMAGE = -3,
  HS_BAD_WINDOW = -4,
  HS_BAD_SHAPES = -5,
  HS_BAD_ALGORITHM = -6,
  HS_MISSING_POINTER = -7,
  HS_BAD_ACTIVATION = -8,
};

// A channels-last batch. `pitch` is the distance between pixels, in elements, so that an image
// can be a range of another's channels.
typedef struct {
  void* data;
  int32_t type, batch, height, width, channels, pitch;
} hs_image;

// Pairs are (vertical, horizontal). `padding` lies above and to the left. A convolution has as much
// again below and to the right, and `extra` on top of that.
typedef struct {
  int32_t kernel[2], stride[2], padding[2], dilation[2], extra[2];
} hs_window;

typedef struct {
  int32_t function;
  float slope;
} hs_activation;

// output = after(activation(input * weights + bias) + residual)
typedef struct {
  hs_image input, output;
  hs_window window;
  int32_t groups, algorithm;
  // If set, `input` is the gradient of the convolution's result and `output` that of its operand.
  int32_t transposed;
  int32_t planar;  // HS_NARROW only: `input` is dense NCHW, as images come
  // Winograd or narrow, forward, with no residual and an activation that never falls: `output` is
  // the maximum of each 2x2 block of the result. Its size may be rounded either way.
  int32_t pooled;
  const float* weights;  // [filters][rows][columns][channels / groups]
  void* packed;          // what HS_PACK wrote, or null to pack `weights` on this call
  const float* bias;     // or null
  hs_activation activation;
  hs_image residual;    // of the output's type; `data` may be null
  hs_activation after;  // linear, or leaky if there is a residual
  const float* slopes;  // null, or one for each filter in place of a leaky `activation`'s own
} hs_conv;

// Packed convolutions in a row, of which all but `depthwise` may be left zero. The images between
// them give only their sizes, and only the last may have a residual.
// Either `expand` and `project` are HS_NARROW and there is no gate, or all are HS_DIRECT.
typedef struct {
  hs_conv expand;     // pointwise
  hs_conv depthwise;  // 3x3, 5x5 or 7x7, with a stride of 1 or 2
  // A gate, which needs `project`: both are pointwise, on one pixel for each image. They turn the
  // means of the depthwise result into a factor for each of its channels.
  hs_conv squeeze, excite;
  hs_conv project;  // pointwise
} hs_bottleneck;

typedef struct {
  hs_image input, gradient;
  hs_window window;
  int32_t groups, algorithm;
  float* result;  // laid out as hs_conv.weights
} hs_weight_grad;

// The maximum or mean of the cells of each window that lie inside the image.
typedef struct {
  hs_image input, output;
  hs_window window;
  int32_t mean;
  // For a maximum, both optional. `choices` gets the tap that each output came from, channels-last
  // and followed by 16 spare bytes. A channel with a negative sign takes its minimum instead.
  uint8_t* choices;
  const float* signs;
} hs_pool;

// A row or a column of the input, and its share. A weight of zero ends a list of them early.
typedef struct {
  int32_t source;
  float weight;
} hs_tap;

// Each row of `output` has `row_taps` of `rows`, and each column `column_taps` of `columns`.
typedef struct {
  hs_image input, output;
  const hs_tap *rows, *columns;
  int32_t row_taps, column_taps;
} hs_resample;

// output = after(activation(norm of input) + residual). In a backward pass `output` and `gradient`
// have one type, which is FP16 only if the input's is, and there is no residual.
typedef struct {
  hs_image input;
  hs_image output;    // backward: the gradient of `input`
  hs_image gradient;  // backward: the gradient of the result
  const float *weight, *bias;
  float *mean, *variance;  // the variance is biased
  float *weight_grad, *bias_grad;
  float eps;
  hs_activation activation;
  // For HS_NORM_BACKWARD: if it has `choices`, `gradient` is that of this maximum of the result.
  hs_pool pool;
  // For HS_NORM on FP32: if `data` is not null, gets the input with a mean of 0 and a variance of
  // 1 in each channel, in FP16. That fits FP16 whatever the input's size and offset.
  hs_image copy;
  int32_t standardized;  // `input` is such a copy
  int32_t fixed;         // the statistics are not the input's own, and so pass on no gradient
  int32_t group;         // above 1: so many channels in a row share their statistics
  int32_t quick;         // swish may be off by 1e-4
  hs_image residual;     // `data` may be null
  hs_activation after;   // linear, or leaky if there is a residual
} hs_norm;

// `count` values in any order.
// HS_SAVE: saved = scale x input. If `output` is not null, both get the ReLU of the input.
// HS_RELU_BACKWARD: output = input where saved is positive, else 0.
typedef struct {
  int64_t count;
  const float* input;
  float* output;
  void* saved;  // FP16
  float* peak;  // HS_SAVE: gets the largest magnitude before scaling, NaN aside
  float scale;
} hs_save;

// Sets `found` to 1 if a value in one of the tensors is NaN or infinite.
typedef struct {
  const float* const* tensors;
  const int64_t* sizes;
  int32_t* found;
  int32_t count;
} hs_finite;

// A stack of matrices: the last two axes are their rows and columns. Strides are in elements, and
// one of zero repeats an operand. The tensors of a call have the same sizes but for what it states.
#define HS_RANK 6
typedef struct {
  void* data;
  int32_t type, sizes[HS_RANK];
  int64_t strides[HS_RANK];
} hs_tensor;

// clang-format off
enum hs_arithmetic {
  HS_COPY, HS_SUM, HS_DIFFERENCE, HS_PRODUCT, HS_QUOTIENT, HS_MAX, HS_MIN, HS_PRELU, HS_POWER,
  HS_CHAIN, HS_ABS, HS_SQRT, HS_EXP, HS_LOG, HS_ERF, HS_SIN, HS_COS, HS_FLOOR,
};
// clang-format on

// output = activation(function(left, right) + addend). Without its `data`, `right` is `left` and
// `addend` is zero. HS_CHAIN is a backward pass: output = left x activation'(right) + addend.
typedef struct {
  hs_tensor output, left, right, addend;
  int32_t function;  // hs_arithmetic
  hs_activation activation;
} hs_elementwise;

// The one row of `output` is `scale` times the HS_SUM, HS_MAX or HS_MIN of each column of `input`,
// or of (input - centre)² if `centre`, which is shaped as `output`, has `data`.
typedef struct {
  hs_tensor input, output, centre;
  int32_t function;
  float scale;
} hs_reduce;

// Of each column.
typedef struct {
  hs_tensor input, output;
  int32_t log;
} hs_softmax;

// Of each row.
typedef struct {
  hs_tensor input, output;
  const float *weight, *bias;
  float eps;
} hs_layer_norm;

// In int16 if both operands are FP16.
typedef struct {
  hs_tensor left, right, output;
} hs_matmul;

// output = softmax(scale x query keyᵀ + mask) value. `mask.data` may be null. In int16 if `key` and
// `value` are FP16.
typedef struct {
  hs_tensor query, key, value, mask, output;
  float scale;
} hs_attention;

// The gradients of attention without a mask, all FP32. `attention.output` is that of its result.
typedef struct {
  hs_attention attention;
  hs_tensor query, key, value;
} hs_attention_grad;

// result[image][channel] = scale x the sum over the image's pixels of `input`, times `factor` if
// that has `data`.
typedef struct {
  hs_image input, factor;
  float* result;
  float scale;
} hs_channel_sums;

// Of a layer norm over each pixel's channels. `output` gets the gradient of `input`, plus `addend`
// if that has `data`, and `sums` those of the weight and then of the bias. Gradients are FP32.
typedef struct {
  hs_image input, gradient, addend, output;
  const float* weight;
  float* sums;
  float eps;
} hs_layer_norm_grad;

// Moves a batch norm's running statistics towards a batch's, whose variance is times `unbiasing`.
typedef struct {
  float *running_mean, *running_variance;
  const float *mean, *variance, *momentum;
  int32_t channels;
  float unbiasing;
} hs_running_statistics;

enum hs_operation {
  HS_PACK,             // hs_conv: fills `packed`, hs_packed_bytes long and aligned to 64
  HS_CONVOLVE,         // hs_conv
  HS_WEIGHT_GRAD,      // hs_weight_grad
  HS_POOL,             // hs_pool
  HS_POOL_BACKWARD,    // hs_pool with `choices`: from the gradient in `output` to that in `input`
  HS_RESAMPLE,         // hs_resample
  HS_ELEMENTWISE,      // hs_elementwise
  HS_REDUCE,           // hs_reduce
  HS_SOFTMAX,          // hs_softmax
  HS_LAYER_NORM,       // hs_layer_norm
  HS_MATMUL,           // hs_matmul
  HS_ATTENTION,        // hs_attention
  HS_NORM_STATISTICS,  // hs_norm: from `input` to `mean` and `variance`
  HS_NORM,             // hs_norm
  HS_NORM_SUMS,        // hs_norm: from `input` and `gradient` to `weight_grad` and `bias_grad`
  HS_NORM_BACKWARD,    // hs_norm, after HS_NORM_SUMS
  HS_BOTTLENECK,       // hs_bottleneck
  HS_SAVE,             // hs_save
  HS_RELU_BACKWARD,    // hs_save
  HS_ATTENTION_GRAD,   // hs_attention_grad
  HS_CHANNEL_SUMS,     // hs_channel_sums
  HS_LAYER_NORM_GRAD,  // hs_layer_norm_grad
  HS_RUNNING_STATISTICS,  // hs_running_statistics
  HS_FINITE,              // hs_finite
};

typedef struct {
  int32_t operation;
  const void* arguments;
} hs_step;

// One task as it ran. Kernels count from 0 in each step, and times are in nanoseconds.
typedef struct {
  int32_t step, kernel, task, thread;
  int64_t start, end;
} hs_task;

// `count` grows by one for each task, also past `capacity`.
typedef struct {
  hs_task* tasks;
  int64_t capacity, count;
} hs_log;

typedef struct {
  int32_t isa, threads;
  void* workspace;  // aligned to 64 bytes
  int64_t workspace_bytes;
  hs_log* log;  // or null
} hs_context;

typedef struct {
  int64_t samples, runs, pixels;  // of the input, as for hs_statistics
  int32_t channels, known_count;
  float* statistics;  // gets a row for each sample
  // Each row is followed by its radius, which bounds the largest rise plus the largest fall.
  const float* known;
} hs_monitor;

// Raised with every change to this file, so that a stale build is noticed.
#define HS_VERSION 10
HS_API int32_t hs_version(void);

// Instruction sets are numbered from 0, the fastest last. Past the last, the name is null.
HS_API const char* hs_isa_name(int32_t isa);
HS_API int32_t hs_supports(int32_t isa);

// A size, or a negative hs_status.
HS_API int64_t hs_packed_bytes(int32_t isa, const hs_conv* conv);

// Whether the library's own threads help the calling thread from now on, instead of OpenMP's.
// They survive a fork, and no call waits for one that has lost its core and holds no task. But they
// would fight with PyTorch's threads, which spin between operations.
HS_API void hs_use_own_threads(int32_t own);

// Calls work(0) to work(count - 1) on the threads that run the kernels.
HS_API void hs_share(int32_t threads, int32_t count, void (*work)(int32_t));

// `x` is [runs][pixels][channels], and `out` [runs][channels][3]: the base-2 logarithms, at least
// -126, of the mean magnitude, the mean step from pixel to pixel and the largest magnitude.
// Returns whether all are finite. Needs AVX2.
HS_API int32_t hs_statistics(int32_t threads, const float* x, int64_t runs, int64_t pixels,
                             int32_t channels, float* out);

// Whether `x` is finite and each of its samples has statistics near a known row. It also clears the
// overflow flag, so that an engine makes one call before its network and one after. Needs AVX2.
HS_API int32_t hs_covered(int32_t threads, const float* x, const hs_monitor* monitor);

// Whether any of the threads has overflowed FP16 or FP32 since the last call, in these kernels or
// in PyTorch's. It reads and clears the processor's own flag. Needs AVX2.
HS_API int32_t hs_overflowed(int32_t threads);

// Runs the steps in order and returns HS_OK. Otherwise runs none, and returns a negative
// hs_status or, if the workspace is too small, the bytes that it needs.
HS_API int64_t hs_run(const hs_context* context, const hs_step* steps, int32_t count);

#ifdef __cplusplus
}
#endif
