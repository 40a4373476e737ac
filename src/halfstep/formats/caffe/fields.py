"""The messages of BVLC Caffe, SSD-Caffe and NVCaffe, merged into one table.

A field is `name:type`, then `*` if it repeats, `=default`, and `@number` if it is ever read from
binary. The forks give one number to different settings, but settings are only read from text,
which goes by name. They are doubles here, so that `0.1` reaches the graph as it was written.
"""

ENUMS = {
    "Type": "DOUBLE FLOAT FLOAT16 INT UINT BOOL",
    "Engine": "DEFAULT CAFFE CUDNN",
    "Phase": "TRAIN TEST",
    "ShareMode": "STRICT PERMISSIVE",
    "VarianceNorm": "FAN_IN FAN_OUT AVERAGE",
    "Backend": "LEVELDB LMDB",
    "PoolMethod": "MAX AVE STOCHASTIC",
    "RoundMode": "CEIL FLOOR",
    "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "EltwiseOp": "PROD SUM MAX",
    "Normalization": "FULL VALID BATCH_SIZE NONE",
    "Seeker": "GET FINDEX",
    "CodeType": "CORNER=1 CENTER_SIZE CORNER_SIZE",
    "AnnotationType": "BBOX",
    "EmitType": "CENTER MIN_OVERLAP",
    "LocLossType": "L2 SMOOTH_L1",
    "ConfLossType": "SOFTMAX LOGISTIC",
    "MatchType": "BIPARTITE PER_PREDICTION",
    "MiningType": "NONE MAX_NEGATIVE HARD_EXAMPLE",
    "ResizeMode": "WARP=1 FIT_SMALL_SIZE FIT_LARGE_SIZE_AND_PAD",
    "PadMode": "CONSTANT=1 MIRRORED REPEAT_NEAREST",
    "InterpMode": "LINEAR=1 AREA NEAREST CUBIC LANCZOS4",
    "SolverMode": "CPU GPU",
    "SnapshotFormat": "HDF5 BINARYPROTO",
    "SolverType": "SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM SAG",
    "LayerType": """
        NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA
        HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS
        POOLING RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER
        SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA SLICE MVN
        ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION""",
}

_BINARY = {
    "BlobShape": "dim:int64*@1",
    "Blob": """
        num:int32@1 channels:int32@2 height:int32@3 width:int32@4 data:float*@5 shape:BlobShape@7
        double_data:double*@8 raw_data_type:Type@10 raw_data:bytes@12""",
    # A blob again, with each packed run of numbers left as bytes for NumPy.
    "PackedBlob": """
        data:bytes@5 shape:BlobShape@7 double_data:bytes@8 raw_data_type:Type@10
        raw_data:bytes@12""",
    "Model": "name:bytes@1 layers:ModelLayerV1*@2 layer:ModelLayer*@100",
    "ModelLayer": "name:bytes@1 type:bytes@2 blobs:bytes*@7",
    "ModelLayerV1": "layer:ModelLayerV0@1 name:bytes@4 blobs:bytes*@6",
    "ModelLayerV0": "name:bytes@1 blobs:bytes*@50",
    "SolverState": """
        iter:int32@1 learned_net:bytes@2 history:bytes*@3 current_step:int32@4
        minimum_loss:float=1e38@5 iter_last_event:int32@6""",
    "Datum": """
        channels:int32@1 height:int32@2 width:int32@3 data:bytes@4 label:int32@5
        float_data:float*@6 encoded:bool@7 record_id:uint32@8""",
    "AnnotatedDatum": """
        datum:Datum@1 type:AnnotationType@2 annotation_group:AnnotationGroup*@3
        record_id:uint32@4""",
    "AnnotationGroup": "group_label:int32@1 annotation:Annotation*@2",
    "Annotation": "instance_id:int32@1 bbox:NormalizedBBox@2",
    "NormalizedBBox": """
        xmin:float@1 ymin:float@2 xmax:float@3 ymax:float@4 label:int32@5 difficult:bool@6
        score:float@7 size:float@8""",
}

_SETTINGS_OF_V1 = """
    name:string bottom:string* top:string* loss_weight:double* include:Rule* exclude:Rule*
    transform_param:Transformation loss_param:Loss accuracy_param:Accuracy concat_param:Concat
    convolution_param:Convolution data_param:Data dropout_param:Dropout eltwise_param:Eltwise
    image_data_param:ImageData inner_product_param:InnerProduct lrn_param:LRN
    pooling_param:Pooling power_param:Power relu_param:ReLU sigmoid_param:Plain
    softmax_param:Softmax slice_param:Slice tanh_param:Plain"""

_NET = {
    "Net": """
        name:string layer:Layer* layers:LayerV1* input:string* input_dim:int32*
        input_shape:BlobShape* force_backward:bool state:State debug_info:bool
        default_forward_type:Type=FLOAT default_backward_type:Type=FLOAT
        default_forward_math:Type=FLOAT default_backward_math:Type=FLOAT
        global_grad_scale:double=1 global_grad_scale_adaptive:bool
        default_conv_algos_override:string reduce_buckets:int32 default_cudnn_math_override:int32
        eltwise_mem_sharing:bool""",
    "State": "phase:Phase=TEST level:int32 stage:string*",
    "Rule": "phase:Phase min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "Param": "name:string share_mode:ShareMode lr_mult:double=1 decay_mult:double=1",
    "LayerV1": f"""{_SETTINGS_OF_V1}
        type:LayerType blobs_lr:double* weight_decay:double* param:string*
        blob_share_mode:ShareMode*""",
    "Layer": f"""{_SETTINGS_OF_V1}
        type:string param:Param* phase:Phase propagate_down:bool* debug:bool
        forward_type:Type=FLOAT backward_type:Type=FLOAT forward_math:Type=FLOAT
        backward_math:Type=FLOAT cudnn_math_override:int32
        prelu_param:PReLU reshape_param:Reshape flatten_param:Flatten batch_norm_param:BatchNorm
        elu_param:ELU bias_param:Bias scale_param:Scale input_param:Input crop_param:Crop
        annotated_data_param:AnnotatedData multibox_loss_param:MultiBoxLoss permute_param:Permute
        prior_box_param:PriorBox detection_output_param:DetectionOutput
        detection_evaluate_param:DetectionEvaluate norm_param:Normalize
        relu6_param:ReLU upsample_param:Upsample shuffle_channel_param:ShuffleChannel""",
    "Filler": """
        type:string=constant value:double min:double max:double=1 mean:double std:double=1
        sparse:int32=-1 variance_norm:VarianceNorm""",
}

_DATA = {
    "Input": "shape:BlobShape*",
    "Data": """
        source:string scale:double=1 mean_file:string batch_size:uint32 crop_size:uint32
        mirror:bool rand_skip:uint32 backend:Backend force_encoded_color:bool prefetch:uint32
        threads:uint32 parser_threads:uint32 cache:bool shuffle:bool precache:bool""",
    "ImageData": """
        source:string scale:double=1 mean_file:string batch_size:uint32=1 crop_size:uint32
        mirror:bool rand_skip:uint32 shuffle:bool new_height:uint32 new_width:uint32
        is_color:bool=true root_folder:string short_side:uint32 threads:uint32 cache:bool
        precache:bool dataset_share_per_node:double=1""",
    "Transformation": """
        scale:double=1 mirror:bool crop_size:uint32 mean_file:string mean_value:double*
        force_color:bool force_gray:bool resize_param:Resize noise_param:Noise
        emit_constraint:EmitConstraint crop_h:uint32 crop_w:uint32 distort_param:Distortion
        expand_param:Expansion use_gpu_transform:bool random_seed:int64=-1
        img_rand_resize_lower:uint32 img_rand_resize_upper:uint32 rand_resize_ratio_lower:double
        rand_resize_ratio_upper:double vertical_stretch_lower:double=1
        vertical_stretch_upper:double=1 horizontal_stretch_lower:double=1
        horizontal_stretch_upper:double=1 allow_upscale:bool""",
    "AnnotatedData": "batch_sampler:BatchSampler* label_map_file:string anno_type:AnnotationType",
    "BatchSampler": """
        use_original_image:bool=true sampler:Sampler sample_constraint:SampleConstraint
        max_sample:uint32 max_trials:uint32=100""",
    "Sampler": """
        min_scale:double=1 max_scale:double=1 min_aspect_ratio:double=1
        max_aspect_ratio:double=1""",
    "SampleConstraint": """
        min_jaccard_overlap:double max_jaccard_overlap:double min_sample_coverage:double
        max_sample_coverage:double min_object_coverage:double max_object_coverage:double""",
    "EmitConstraint": "emit_type:EmitType emit_overlap:double",
    "Resize": """
        prob:double=1 resize_mode:ResizeMode height:uint32 width:uint32 pad_mode:PadMode
        pad_value:double* interp_mode:InterpMode* height_scale:uint32 width_scale:uint32""",
    "Distortion": """
        brightness_prob:double brightness_delta:double contrast_prob:double contrast_lower:double
        contrast_upper:double hue_prob:double hue_delta:double saturation_prob:double
        saturation_lower:double saturation_upper:double random_order_prob:double""",
    "Expansion": "prob:double=1 max_expand_ratio:double=1",
    "Noise": """
        prob:double hist_eq:bool inverse:bool decolorize:bool gauss_blur:bool jpeg:double=-1
        posterize:bool erode:bool saltpepper:bool saltpepper_param:SaltPepper clahe:bool
        convert_to_hsv:bool convert_to_lab:bool""",
    "SaltPepper": "fraction:double value:double*",
    "LabelMap": "item:LabelMapItem*",
    "LabelMapItem": "name:string label:int32 display_name:string",
}

_LAYERS = {
    "Convolution": """
        num_output:uint32 bias_term:bool=true pad:uint32* kernel_size:uint32* group:uint32=1
        stride:uint32* weight_filler:Filler bias_filler:Filler pad_h:uint32 pad_w:uint32
        kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32 engine:Engine axis:int32=1
        force_nd_im2col:bool dilation:uint32* cudnn_convolution_algo_seeker:Seeker
        conv_algos_override:string""",
    "InnerProduct": """
        num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler axis:int32=1
        transpose:bool""",
    "Pooling": """
        pool:PoolMethod kernel_size:uint32 stride:uint32=1 pad:uint32 kernel_h:uint32
        kernel_w:uint32 stride_h:uint32 stride_w:uint32 pad_h:uint32 pad_w:uint32 engine:Engine
        global_pooling:bool round_mode:RoundMode ceil_mode:bool=true torch_pooling:bool""",
    "LRN": """
        local_size:uint32=5 alpha:double=1 beta:double=0.75 norm_region:NormRegion k:double=1
        engine:Engine""",
    "BatchNorm": """
        use_global_stats:bool moving_average_fraction:double=0.999 eps:double=1e-5
        scale_filler:Filler bias_filler:Filler scale_bias:bool engine:Engine""",
    "Scale": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
    "Bias": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "ReLU": "negative_slope:double engine:Engine",
    "PReLU": "filler:Filler channel_shared:bool",
    "ELU": "alpha:double=1 lambda:double=1",
    "Plain": "engine:Engine",
    "Power": "power:double=1 scale:double=1 shift:double",
    "Dropout": "dropout_ratio:double=0.5 engine:Engine random_seed:int64=-1",
    "Eltwise": "operation:EltwiseOp=SUM coeff:double* stable_prod_grad:bool=true",
    "Concat": "concat_dim:uint32=1 axis:int32=1",
    "Slice": "slice_dim:uint32=1 slice_point:uint32* axis:int32=1",
    "Crop": "axis:int32=2 offset:uint32*",
    "Flatten": "axis:int32=1 end_axis:int32=-1",
    "Reshape": "shape:BlobShape axis:int32 num_axes:int32=-1",
    "Softmax": "engine:Engine axis:int32=1",
    "Loss": """
        ignore_label:int32 normalize:bool normalization:Normalization=VALID
        label_smoothing:double""",
    "Accuracy": "top_k:uint32=1 axis:int32=1 ignore_label:int32",
    "Upsample": "scale:double=2",
    "ShuffleChannel": "group:uint32=1",
}

_SSD = {
    "Permute": "order:uint32*",
    "Normalize": """
        across_spatial:bool=true scale_filler:Filler channel_shared:bool=true eps:double=1e-10""",
    "PriorBox": """
        min_size:double* max_size:double* aspect_ratio:double* flip:bool=true clip:bool
        variance:double* img_size:uint32 img_h:uint32 img_w:uint32 step:double step_h:double
        step_w:double offset:double=0.5""",
    "MultiBoxLoss": """
        loc_loss_type:LocLossType=SMOOTH_L1 conf_loss_type:ConfLossType loc_weight:double=1
        num_classes:uint32 share_location:bool=true match_type:MatchType=PER_PREDICTION
        overlap_threshold:double=0.5 use_prior_for_matching:bool=true background_label_id:uint32
        use_difficult_gt:bool=true do_neg_mining:bool neg_pos_ratio:double=3
        neg_overlap:double=0.5 code_type:CodeType encode_variance_in_target:bool
        map_object_to_agnostic:bool ignore_cross_boundary_bbox:bool bp_inside:bool
        mining_type:MiningType=MAX_NEGATIVE nms_param:NonMaximumSuppression sample_size:int32=64
        use_prior_for_nms:bool ignore_difficult_gt:bool""",
    "NonMaximumSuppression": "nms_threshold:double=0.3 top_k:int32 eta:double=1",
    "DetectionOutput": """
        num_classes:uint32 share_location:bool=true background_label_id:int32
        nms_param:NonMaximumSuppression save_output_param:SaveOutput code_type:CodeType
        keep_top_k:int32=-1 variance_encoded_in_target:bool confidence_threshold:double
        visualize:bool visualize_threshold:double save_file:string""",
    "SaveOutput": """
        output_directory:string output_name_prefix:string output_format:string
        label_map_file:string name_size_file:string num_test_image:uint32 resize_param:Resize""",
    "DetectionEvaluate": """
        num_classes:uint32 background_label_id:uint32 overlap_threshold:double=0.5
        evaluate_difficult_gt:bool=true name_size_file:string resize_param:Resize""",
}

_SOLVER = """
    net:string net_param:Net train_net:string train_net_param:Net train_state:State
    test_net:string* test_net_param:Net* test_state:State* test_iter:int32* test_interval:int32
    test_compute_loss:bool test_initialization:bool=true test_and_snapshot_last_epochs:int32
    eval_type:string=classification ap_version:string=Integral show_per_class_result:bool
    max_iter:int32 iter_size:int32=1 display:int32 average_loss:int32=1 debug_info:bool
    base_lr:double lr_policy:string gamma:double power:double stepsize:int32 stepvalue:int32*
    plateau_winsize:int32* rampup_interval:int32 rampup_lr:double min_lr:double
    type:string=SGD solver_type:SolverType momentum:double momentum2:double=0.999
    delta:double=1e-8 rms_decay:double=0.99 clip_gradients:double=-1
    momentum_policy:string=fixed max_momentum:double=0.99 momentum_power:double=1
    weight_decay:double regularization_type:string=L2 weight_decay_policy:string=fixed
    weight_decay_power:double=1 max_weight_decay:double
    larc:bool larc_policy:string=scale larc_eta:double=0.001 larc_turbo:bool
    snapshot:int32 snapshot_prefix:string snapshot_diff:bool snapshot_after_train:bool=true
    snapshot_format:SnapshotFormat=BINARYPROTO store_blobs_in_old_format:bool weights:string*
    solver_data_type:Type=FLOAT solver_mode:SolverMode=GPU device_id:int32 random_seed:int64=-1
    layer_wise_reduce:bool=true per_parameter_reduce:bool"""

MESSAGES = {**_BINARY, **_NET, **_DATA, **_LAYERS, **_SSD, "Solver": _SOLVER}
