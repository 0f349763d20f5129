"""Other people's models at tiny sizes, with random weights: (build, its inputs) by family/name."""

from functools import partial

import timm
import torch
import torchvision
import transformers
from torchvision.models import detection, segmentation
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

TIMM = """resnet18 resnet26d resnext26ts seresnext26d_32x4d res2net50_48w_2s resnest14d skresnet18
regnety_002 regnetx_002 efficientnet_b0 tf_efficientnet_lite0 tf_efficientnetv2_b0 mixnet_s
mobilenetv2_050 mobilenetv3_small_050 mobilenetv4_conv_small repvgg_a0 mobileone_s0 ghostnet_050
rexnet_100 densenet121 dla34 cspresnet50 ese_vovnet19b_dw hrnet_w18_small selecsls42b xception41
resnetblur18 resnetv2_50 nf_resnet26 convnext_atto mobilevit_xxs fastvit_t8 hgnetv2_b0"""
TORCHVISION = """resnet50 resnext50_32x4d mobilenet_v2 mobilenet_v3_small efficientnet_b0
regnet_y_400mf shufflenet_v2_x0_5 mnasnet0_5 densenet121 squeezenet1_1"""


def images(side=64):
    return (torch.rand(2, 3, side, side, dtype=torch.float64),)


def scenes(side=64):
    boxes = torch.tensor([[4.0, 6, 40, 50], [20, 10, 60, 30]], dtype=torch.float64)
    masks = (torch.rand(2, side, side) > 0.5).byte()
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks}] * 2
    return list(images(side)[0]), targets


def detector(kind, **options):
    is_one_stage = kind in (detection.FCOS, detection.RetinaNet)
    extra = torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256)
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": extra} if is_one_stage else {}
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **levels)
    return kind(backbone, num_classes=3, **{"min_size": 64, "max_size": 64} | options)


def hugging_face(name, **options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**options))


FEW_BOXES = {
    "rpn_post_nms_top_n_train": 6,
    "rpn_post_nms_top_n_test": 4,
    "box_detections_per_img": 3,
}
SMALL_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
SMALL_DETR = {
    **{"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"d_model": 32, "num_queries": 4},
}


def resnet_backbone(*stages):
    return transformers.ResNetConfig(**SMALL_RESNET, out_indices=list(stages))


MODELS = {f"timm/{n}": (partial(timm.create_model, n, num_classes=3), images) for n in TIMM.split()}
MODELS |= {
    f"torchvision/{name}": (partial(torchvision.models.get_model, name, num_classes=3), images)
    for name in TORCHVISION.split()
}
MODELS |= {
    "torchvision/mask_rcnn": (partial(detector, detection.MaskRCNN, **FEW_BOXES), scenes),
    "torchvision/fcos": (
        partial(detector, detection.FCOS, score_thresh=0.0, detections_per_img=5),
        scenes,
    ),
    "torchvision/retinanet": (
        partial(detector, detection.RetinaNet, score_thresh=0.0, detections_per_img=5),
        scenes,
    ),
    "torchvision/deeplabv3": (
        partial(segmentation.deeplabv3_mobilenet_v3_large, weights_backbone=None, num_classes=3),
        images,
    ),
    "torchvision/lraspp": (
        partial(segmentation.lraspp_mobilenet_v3_large, weights_backbone=None),
        images,
    ),
}
MODELS |= {
    f"transformers/{name}": (partial(hugging_face, name, **options), images)
    for name, options in {
        "ResNetModel": SMALL_RESNET,
        "RegNetModel": SMALL_RESNET | {"groups_width": 8},
        "MobileNetV1Model": {"depth_multiplier": 0.25},
        "MobileNetV2Model": {"depth_multiplier": 0.25},
        "MobileViTModel": {"hidden_sizes": [16, 16, 16]},
        "EfficientNetModel": {
            "width_coefficient": 0.25,
            "depth_coefficient": 0.3,
            "hidden_dim": 320,
        },
        "ConvNextModel": {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]},
        "DetrForObjectDetection": SMALL_DETR | {"backbone_config": resnet_backbone(4)},
        "ConditionalDetrModel": SMALL_DETR | {"backbone_config": resnet_backbone(4)},
        "UperNetForSemanticSegmentation": {
            "backbone_config": resnet_backbone(1, 2, 3, 4),
            "hidden_size": 16,
            "use_auxiliary_head": False,
        },
    }.items()
}
