// From a step to the kernels that do it. Included after an instruction set's primitives.
#pragma once

#include "attention.h"
#include "bottleneck.h"
#include "depthwise.h"
#include "depthwise_panels.h"
#include "direct.h"
#include "finite.h"
#include "narrow.h"
#include "norm.h"
#include "partial_sums.h"
#include "pool.h"
#include "reduce.h"
#include "resample.h"
#include "saved.h"
#include "sums.h"
#include "thin_matmul.h"
#include "weight_grad.h"
#include "winograd.h"

namespace {

// Runs a step's kernels or, when only measuring, finds the workspace that they need.
class Launcher {
 public:
  Launcher(Cores cores, Workspace workspace, bool measuring)
      : cores_(cores), workspace_(workspace), arena_(workspace.shared), measuring_(measuring) {}

  Demand demand() const { return {arena_.used(), scratch_}; }

  void launch(const hs_step& step) {
    switch (step.operation) {
      case HS_PACK:
        return pack(*static_cast<const hs_conv*>(step.arguments));
      case HS_CONVOLVE:
        return convolve(*static_cast<const hs_conv*>(step.arguments));
      case HS_BOTTLENECK:
        return bottleneck(*static_cast<const hs_bottleneck*>(step.arguments));
      case HS_WEIGHT_GRAD:
        return weight_grad(*static_cast<const hs_weight_grad*>(step.arguments));
      case HS_POOL:
        return start(Pool(*static_cast<const hs_pool*>(step.arguments), cores_.threads));
      case HS_POOL_BACKWARD:
        return start(PoolBackward(*static_cast<const hs_pool*>(step.arguments), cores_.threads));
      case HS_RESAMPLE:
        return start(Resample(*static_cast<const hs_resample*>(step.arguments), cores_.threads));
      case HS_ELEMENTWISE:
        return elementwise(*static_cast<const hs_elementwise*>(step.arguments));
      case HS_REDUCE:
        return start(Reduce(*static_cast<const hs_reduce*>(step.arguments), cores_.threads));
      case HS_SOFTMAX:
        return start(Softmax(*static_cast<const hs_softmax*>(step.arguments), cores_.threads));
      case HS_LAYER_NORM:
        return start(LayerNorm(*static_cast<const hs_layer_norm*>(step.arguments), cores_.threads));
      case HS_MATMUL:
        return matmul(*static_cast<const hs_matmul*>(step.arguments));
      case HS_ATTENTION:
        return attention(*static_cast<const hs_attention*>(step.arguments));
      case HS_ATTENTION_GRAD:
        return attention_grad(*static_cast<const hs_attention_grad*>(step.arguments));
      case HS_CHANNEL_SUMS: {
        const auto& call = *static_cast<const hs_channel_sums*>(step.arguments);
        return sum_in_parts(call.result, Size{call.input.batch} * call.input.channels,
                            ChannelSums(call, cores_.threads));
      }
      case HS_LAYER_NORM_GRAD: {
        const auto& call = *static_cast<const hs_layer_norm_grad*>(step.arguments);
        return sum_in_parts(call.sums, 2 * call.input.channels,
                            LayerNormGrad(call, cores_.threads));
      }
      case HS_FINITE:
        return start(FiniteCheck(*static_cast<const hs_finite*>(step.arguments), cores_.threads));
      case HS_RUNNING_STATISTICS:
        if (!measuring_) track(*static_cast<const hs_running_statistics*>(step.arguments));
        return;
      case HS_SAVE:
      case HS_RELU_BACKWARD:
        if (!measuring_) {
          const Save save(*static_cast<const hs_save*>(step.arguments), cores_.threads);
          step.operation == HS_SAVE ? save.forward() : save.backward();
        }
        return;
      default:
        const BatchNorm norm(*static_cast<const hs_norm*>(step.arguments), cores_.threads);
        char* buffers = arena_.take<char>(norm.workspace_bytes());
        if (!measuring_) norm.run(step.operation, buffers);
    }
  }

 private:
  template <class Kernel>
  void start(const Kernel& kernel) {
    if (measuring_) {
      scratch_ = max(scratch_, scratch_bytes(kernel));
    } else {
      run_tasks(kernel, cores_.threads, workspace_);
    }
  }

  void pack(const hs_conv& conv) {
    is_float(conv) ? start(PackFloat(conv)) : start(PackInt16(conv, cores_));
  }

  void convolve(hs_conv conv) {
    if (!conv.packed) {
      conv.packed = arena_.take<char>(packed_bytes(conv));
      pack(conv);
    }
    switch (conv.algorithm) {
      case HS_WINOGRAD_2:
      case HS_WINOGRAD_4:
        return with_form(conv,
                         [&](auto form) { start(WinogradConv<decltype(form)>(conv, cores_)); });
      case HS_NARROW:
        return start(NarrowConv(conv, cores_.threads));
      case HS_DEPTHWISE:
        return depthwise(conv);
      default:
        if (conv.transposed && !is_pointwise(conv.window)) return start(ScatterConv(conv, cores_));
        return start(DirectConv(conv, cores_));
    }
  }

  void depthwise(hs_conv conv) {
    hs_window& w = conv.window;
    if (reverses_taps(conv)) {
      conv.transposed = false;
      for (int axis = 0; axis < 2; ++axis) w.padding[axis] = w.kernel[axis] - 1 - w.padding[axis];
    }
    // 3x3 with a stride of 2 does little but read. Where a panel is half a cache line, whole pixels
    // are read faster.
    const bool by_pixels = kPanel * sizeof(Half) < kCacheLine && w.kernel[0] == 3 &&
                           w.stride[0] == 2 && conv.groups == conv.input.channels;
    if (!conv.transposed && is_usual_square(w) && !by_pixels) {
      return start(DepthwisePanels(nullptr, conv, cores_));
    }
    return start(DepthwiseConv(conv, cores_.threads));
  }

  void bottleneck(const hs_bottleneck& block) {
    if ((block.expand.packed ? block.expand : block.project).algorithm == HS_NARROW) {
      return start(Bottleneck(block, cores_.threads));
    }
    hs_conv depthwise = block.depthwise, squeeze = block.squeeze, excite = block.excite;
    hs_conv project = block.project;
    if (project.packed) project.input = depthwise.output = temporary(depthwise.output);
    DepthwisePanels wide(block.expand.packed ? &block.expand : nullptr, depthwise, cores_);
    if (!squeeze.packed) {
      start(wide);
      if (project.packed) start(DirectConv(project, cores_));
      return;
    }
    hs_image* const vectors[] = {&squeeze.input, &squeeze.output, &excite.output};
    for (hs_image* image : vectors) {
      image->type = HS_FLOAT32;
      *image = temporary(*image);
    }
    excite.input = squeeze.output;
    const hs_image& means = squeeze.input;
    float* totals = arena_.take<float>(Size{means.batch} * wide.bands() * means.pitch);
    wide.add_up_in(totals);
    start(wide);
    start(BandMeans{totals, means, wide.bands(), project.input.height * project.input.width});
    start(DirectConv(squeeze, cores_));
    start(DirectConv(excite, cores_));
    start(DirectConv(project, cores_, &excite.output));
  }

  // Room in the workspace for an image like this. Its pixels are whole panels, so threads that
  // write different ones share few cache lines.
  hs_image temporary(hs_image image) {
    image.pitch = round_up(image.channels, kPanel);
    image.data = arena_.take<char>(Size{pixels(image)} * image.pitch * element_bytes(image));
    return image;
  }

  void elementwise(const hs_elementwise& call) {
    Interleave::serves(call) ? start(Interleave(call, cores_.threads))
                             : start(Elementwise(call, cores_.threads));
  }

  void matmul(const hs_matmul& call) {
    if (ThinMatMul::serves(call)) return start(ThinMatMul(call, cores_.threads));
    both_half(call.left, call.right) ? start(MatMul<Int16Operand>(call, cores_))
                                     : start(MatMul<FloatOperand>(call, cores_));
  }

  void attention(const hs_attention& call) {
    both_half(call.key, call.value) ? start(Attention<Int16Operand>(call, cores_))
                                    : start(Attention<FloatOperand>(call, cores_));
  }

  void attention_grad(const hs_attention_grad& call) {
    both_half(call.attention.key, call.attention.value)
        ? start(AttentionGrad<Int16Operand>(call, cores_))
        : start(AttentionGrad<FloatOperand>(call, cores_));
  }

  void weight_grad(const hs_weight_grad& grad) {
    switch (grad.algorithm) {
      case HS_WINOGRAD_2:
        return sum_in_parts(grad, WeightGrad<WinogradSource<Winograd2>>(grad, cores_));
      case HS_WINOGRAD_4:
        return sum_in_parts(grad, WeightGrad<WinogradSource<Winograd4>>(grad, cores_));
      case HS_NARROW:
        return sum_in_parts(grad, NarrowWeightGrad(grad, cores_.threads));
      case HS_DEPTHWISE:
        return sum_in_parts(grad, DepthwiseWeightGrad(grad, cores_.threads));
      default:
        return sum_in_parts(grad, WeightGrad<DirectSource>(grad, cores_));
    }
  }

  template <class Kernel>
  void sum_in_parts(const hs_weight_grad& grad, const Kernel& kernel) {
    const Size size =
        Size{grad.gradient.channels} * taps(grad.window) * (grad.input.channels / grad.groups);
    sum_in_parts(grad.result, size, kernel);
  }

  template <class Kernel>
  void sum_in_parts(float* result, Size size, const Kernel& kernel) {
    const PartialSums sums{result, arena_.take<float>((kernel.parts() - 1) * size), size,
                           kernel.parts()};
    start(IntoParts<Kernel>{kernel, sums});
    if (sums.parts > 1) start(sums);
  }

  Cores cores_;
  Workspace workspace_;
  Arena arena_;
  bool measuring_;
  Size scratch_ = 0;
};

Demand demand(const hs_step& step, Cores cores) {
  Launcher launcher(cores, {}, true);
  launcher.launch(step);
  return launcher.demand();
}

void run(const hs_step& step, Cores cores, Workspace workspace) {
  Launcher(cores, workspace, false).launch(step);
}

}  // namespace
