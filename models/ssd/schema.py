"""The supported fields of `pipeline.config`, with the Object Detection API's default values."""

from typing import Any

from harness.models.detection import text_protos

_NORMAL = {"mean": 0.0, "stddev": 1.0}
_HYPERPARAMS = {
    "op": ("CONV", "FC"),
    "activation": ("RELU", "RELU_6", "NONE"),
    "regularizer": {"l2_regularizer": {"weight": 1.0}},
    "initializer": {"truncated_normal_initializer": _NORMAL, "random_normal_initializer": _NORMAL},
    "batch_norm": {"decay": 0.999, "epsilon": 0.001, "center": True, "scale": False, "train": True},
}
_SSD = {
    "num_classes": 0,
    "freeze_batchnorm": False,
    "encode_background_as_zeros": False,
    "negative_class_weight": 1.0,
    "normalize_loss_by_num_matches": True,
    "normalize_loc_loss_by_codesize": False,
    "add_background_class": True,
    "explicit_background_class": False,
    "use_confidences_as_targets": False,
    "box_coder": {
        "faster_rcnn_box_coder": {
            "y_scale": 10.0,
            "x_scale": 10.0,
            "height_scale": 5.0,
            "width_scale": 5.0,
        }
    },
    "matcher": {
        "argmax_matcher": {
            "matched_threshold": 0.5,
            "unmatched_threshold": 0.5,
            "ignore_thresholds": False,
            "negatives_lower_than_unmatched": True,
            "force_match_for_each_row": False,
        }
    },
    "similarity_calculator": {"iou_similarity": {}},
    "anchor_generator": {
        "multiscale_anchor_generator": {
            "min_level": 3,
            "max_level": 7,
            "anchor_scale": 4.0,
            "aspect_ratios": [1.0],
            "scales_per_octave": 2,
            "normalize_coordinates": True,
        }
    },
    "image_resizer": {
        "fixed_shape_resizer": {
            "height": 300,
            "width": 300,
            "resize_method": ("BILINEAR", "NEAREST_NEIGHBOR", "BICUBIC", "AREA"),
            "convert_to_grayscale": False,
        }
    },
    "box_predictor": {
        "weight_shared_convolutional_box_predictor": {
            "depth": 0,
            "num_layers_before_predictor": 0,
            "kernel_size": 3,
            "class_prediction_bias_init": 0.0,
            "conv_hyperparams": _HYPERPARAMS,
            "share_prediction_tower": False,
            "box_code_size": 4,
            "use_dropout": False,
            "use_depthwise": False,
            "score_converter": ("IDENTITY", "SIGMOID"),
        }
    },
    "feature_extractor": {
        "type": "",
        "fpn": {"min_level": 3, "max_level": 7, "additional_layer_depth": 256},
        "conv_hyperparams": _HYPERPARAMS,
        "override_base_feature_extractor_hyperparams": False,
        "depth_multiplier": 1.0,
        "pad_to_multiple": 1,
        "use_explicit_padding": False,
        "use_depthwise": False,
        "batch_norm_trainable": True,
    },
    "loss": {
        "classification_loss": {
            "weighted_sigmoid_focal": {"alpha": 0.0, "gamma": 2.0},
            "weighted_sigmoid": {},
        },
        "localization_loss": {"weighted_smooth_l1": {"delta": 1.0}},
        "classification_weight": 1.0,
        "localization_weight": 1.0,
    },
    "post_processing": {
        "batch_non_max_suppression": {
            "score_threshold": 0.0,
            "iou_threshold": 0.6,
            "max_detections_per_class": 100,
            "max_total_detections": 100,
        },
        "score_converter": ("IDENTITY", "SIGMOID", "SOFTMAX"),
        "logit_scale": 1.0,
    },
}
_LEARNING_RATE = {
    "constant_learning_rate": {"learning_rate": 0.002},
    "manual_step_learning_rate": {
        "initial_learning_rate": 0.002,
        "schedule": [{"step": 0, "learning_rate": 0.002}],
        "warmup": False,
    },
    "cosine_decay_learning_rate": {
        "learning_rate_base": 0.002,
        "total_steps": 4000000,
        "warmup_learning_rate": 0.0002,
        "warmup_steps": 10000,
        "hold_base_rate_steps": 0,
    },
}
_AUGMENTATION: dict[str, Any] = {
    "random_horizontal_flip": {},
    "random_vertical_flip": {},
    "random_rotation90": {},
    "random_adjust_brightness": {"max_delta": 0.2},
    "random_adjust_contrast": {"min_delta": 0.8, "max_delta": 1.25},
    "random_adjust_hue": {"max_delta": 0.02},
    "random_adjust_saturation": {"min_delta": 0.8, "max_delta": 1.25},
    "random_distort_color": {"color_ordering": 0},
    "random_pixel_value_scale": {"minval": 0.9, "maxval": 1.1},
    "random_rgb_to_gray": {"probability": 0.1},
    "random_crop_image": {
        "min_object_covered": 1.0,
        "min_aspect_ratio": 0.75,
        "max_aspect_ratio": 1.33,
        "min_area": 0.1,
        "max_area": 1.0,
        "overlap_thresh": 0.3,
        "random_coef": 0.0,
        "clip_boxes": True,
    },
}
_TRAINING = {
    "batch_size": 32,
    "num_steps": 0,
    "fine_tune_checkpoint": "",
    "fine_tune_checkpoint_type": "",
    "fine_tune_checkpoint_version": ("V1", "V2", "UNKNOWN"),
    "from_detection_checkpoint": False,
    "load_all_detection_checkpoint_vars": False,
    "data_augmentation_options": [_AUGMENTATION],
    "optimizer": {
        "momentum_optimizer": {"learning_rate": _LEARNING_RATE, "momentum_optimizer_value": 0.9},
        "use_moving_average": True,
    },
    "gradient_clipping_by_norm": 0.0,
    "add_regularization_loss": True,
    "freeze_variables": [""],
    "update_trainable_variables": [""],
    "merge_multiple_label_boxes": False,
}
_READER = {
    "tf_record_input_reader": {"input_path": [""]},
    "label_map_path": "",
    "max_number_of_boxes": 100,
    "sample_1_of_n_examples": 1,
}
_EVALUATION = {
    "metrics_set": [""],
    "batch_size": 1,
    "num_visualizations": 10,
    "min_score_threshold": 0.5,
    "max_num_boxes_to_visualize": 20,
    "include_metrics_per_category": False,
    "use_moving_averages": False,
}
FIELDS = {
    "model": {"ssd": _SSD},
    "train_config": _TRAINING,
    "train_input_reader": _READER,
    "eval_config": _EVALUATION,
    "eval_input_reader": [_READER],
}
Pipeline = text_protos.message_class("Pipeline", FIELDS)

# The names of the fields above for which only the default value is supported.
ONLY_DEFAULT = {
    *("op", "center", "add_background_class", "explicit_background_class", "ignore_thresholds"),
    *("use_confidences_as_targets", "negatives_lower_than_unmatched", "normalize_coordinates"),
    *("convert_to_grayscale", "box_code_size", "use_dropout", "use_depthwise", "depth_multiplier"),
    *("pad_to_multiple", "use_explicit_padding", "batch_norm_trainable", "clip_boxes"),
    *("fine_tune_checkpoint_version", "merge_multiple_label_boxes", "use_moving_averages"),
}
# The names of fields that are ignored with a warning, because they do not affect results.
HARMLESS = {
    *("inplace_batchnorm_update", "use_matmul_gather", "min_depth", "regularize_depthwise"),
    *("dropout_keep_probability", "implicit_example_weight", "use_static_shapes"),
    *("anchorwise_output", "sync_replicas", "startup_delay_steps", "replicas_to_aggregate"),
    *("max_number_of_boxes", "unpad_groundtruth_tensors", "keep_checkpoint_every_n_hours"),
    *("use_bfloat16", "summarize_gradients", "moving_average_decay", "batch_queue_capacity"),
    *("num_batch_queue_threads", "prefetch_queue_capacity", "retain_original_images"),
    *("name", "shuffle", "num_readers", "num_epochs", "shuffle_buffer_size", "read_block_length"),
    *("filenames_shuffle_buffer_size", "num_parallel_batches", "num_prefetch_batches"),
    *("queue_capacity", "min_after_dequeue", "prefetch_size", "num_parallel_map_calls"),
    *("load_instance_masks", "mask_type", "num_examples", "max_evals", "eval_interval_secs"),
    *("visualize_groundtruth_boxes", "groundtruth_box_visualization_color", "save_graph"),
    *("skip_scores", "skip_labels", "keep_image_id_for_visualization_export"),
    *("visualization_export_dir", "export_path"),
}
