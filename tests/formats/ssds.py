"""A tiny SSD as prototxt, in parts."""

BODY = """
layer { name: "body" type: "Convolution" bottom: "data" top: "body"
  convolution_param { num_output: 8 kernel_size: 8 stride: 8 weight_filler { type: "xavier" } } }
layer { name: "norm" type: "Normalize" bottom: "body" top: "norm"
  norm_param { across_spatial: false channel_shared: false scale_filler { value: 4 } } }
layer { name: "loc" type: "Convolution" bottom: "norm" top: "loc"
  convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "xavier" } } }
layer { name: "loc_perm" type: "Permute" bottom: "loc" top: "loc_perm"
  permute_param { order: [0, 2, 3, 1] } }
layer { name: "offsets" type: "Flatten" bottom: "loc_perm" top: "offsets" }
layer { name: "conf" type: "Convolution" bottom: "norm" top: "conf"
  convolution_param { num_output: 6 kernel_size: 1 weight_filler { type: "xavier" } } }
layer { name: "conf_perm" type: "Permute" bottom: "conf" top: "conf_perm"
  permute_param { order: [0, 2, 3, 1] } }
layer { name: "logits" type: "Flatten" bottom: "conf_perm" top: "logits" }
layer { name: "boxes" type: "PriorBox" bottom: "norm" bottom: "data" top: "boxes"
  prior_box_param { min_size: 11 max_size: 19 variance: [0.1, 0.1, 0.2, 0.2] } }
layer { name: "priors" type: "Concat" bottom: "boxes" top: "priors" concat_param { axis: 2 } }
"""
INPUT = 'input: "data" input_shape { dim: [1, 3, 24, 40] }'
DATA = """
layer { name: "data" type: "AnnotatedData" top: "data" top: "label"
  data_param { source: "train_lmdb" backend: LMDB batch_size: 4 }
  transform_param { mean_value: 127 scale: 0.01 resize_param { height: 24 width: 40 } }
  annotated_data_param { label_map_file: "names.prototxt" } }
"""
OUTPUT = """
layer { name: "rows" type: "Reshape" bottom: "logits" top: "rows"
  reshape_param { shape { dim: [0, -1, 3] } } }
layer { name: "softmax" type: "Softmax" bottom: "rows" top: "softmax" softmax_param { axis: 2 } }
layer { name: "scores" type: "Flatten" bottom: "softmax" top: "scores" }
layer { name: "out" type: "DetectionOutput" bottom: ["offsets", "scores", "priors"] top: "out"
  detection_output_param { num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 0.2
    keep_top_k: 20 nms_param { nms_threshold: 0.25 top_k: 15 } } }
"""
LOSS = """
layer { name: "loss" type: "MultiBoxLoss" top: "loss"
  bottom: ["offsets", "logits", "priors", "label"]
  multibox_loss_param { num_classes: 3 code_type: CENTER_SIZE overlap_threshold: 0.35 } }
"""
EVALUATE = """
layer { name: "eval" type: "DetectionEvaluate" bottom: ["out", "label"] top: "eval"
  detection_evaluate_param { num_classes: 3 evaluate_difficult_gt: false } }
"""
NAMES = """
item { name: "background" label: 0 } item { name: "red" label: 1 } item { name: "blue" label: 2 }
"""
