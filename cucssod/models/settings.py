"""Settings of the detector. The defaults are Soft Teacher's Faster R-CNN."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cucssod.metrics.detection_limit import COCO_MAX_DETECTIONS, compute_detection_limit
from cucssod.settings import ConfigModel, Fraction


class BackboneSettings(ConfigModel):
    name: str = "resnet50.tv_in1k"
    """The name of a timm model that provides feature maps."""
    options: dict[str, bool | int | float | str | list[int]] = Field(default_factory=dict)
    """Extra keyword arguments for timm.create_model."""
    pretrained: bool = True
    """Start from pretrained weights. If false, every layer is trained, including batch norm."""
    batch_norm: Literal["frozen", "live"] = "frozen"
    """"frozen" fixes the statistics, scale and shift of batch norm and folds it into the convolutions. "live" trains
    it."""
    frozen_stride: NonNegativeInt = 4
    """Layers up to this stride are frozen. 4 freezes the stem and the first stage, and 0 freezes nothing."""
    frozen_maps: NonNegativeInt = 0
    """The layers that compute the first N feature maps are also frozen. This suits transformers, whose maps all have
    the same stride."""


class EncoderSettings(ConfigModel):
    enabled: bool | Literal["auto"] = False
    """Add a vision transformer's features to the backbone's in the pyramid. "auto" follows the model of --init, and
    otherwise adds it if the backbone is pretrained, its weights are available and --minutes is long enough."""
    name: str = "vit_small_patch14_dinov2.lvd142m"
    """The name of the timm vision transformer."""
    weights: str = ""
    """The path of its pretrained weights, or "" to download them."""
    blocks: tuple[NonNegativeInt, ...] = Field((5, 8, 11), min_length=1)
    """The indices of the blocks whose outputs are used."""
    frozen_blocks: NonNegativeInt = 6
    """The number of leading blocks that are not trained."""
    stride: Annotated[int, Field(ge=4, le=32)] = 16
    """The transformer's input is resized so that each token covers this many pixels of a view."""
    learning_rate_factor: PositiveFloat = 0.03
    """The transformer's learning rate, as a fraction of optimizer.rate."""

    def get_output_blocks(self) -> list[int]:
        """Return the indices of `blocks` and of the last frozen block, whose output marks what is frozen."""
        return sorted({*self.blocks, min(self.frozen_blocks - 1, max(self.blocks))} - {-1})

    def get_backbone_settings(self) -> BackboneSettings:
        indices = self.get_output_blocks()
        frozen_map_count = sum(index < self.frozen_blocks for index in indices)
        return BackboneSettings(
            name=self.name, options={"out_indices": indices}, frozen_stride=0, frozen_maps=frozen_map_count
        )


class PyramidSettings(ConfigModel):
    strides: tuple[Literal[4, 8, 16, 32], ...] = Field((4, 8, 16, 32), min_length=1)
    """The strides of the feature pyramid's levels."""
    extra_level: bool = True
    """Add a coarser pyramid level that only the RPN uses."""
    width: PositiveInt = 256
    """The number of channels in each pyramid level."""
    lateral_norm: bool = False
    """Apply group norm to the lateral connections, which stabilizes short runs at a high learning rate."""

    @model_validator(mode="after")
    def _validate_strides(self) -> Self:
        if any(coarse != 2 * fine for fine, coarse in zip(self.strides, self.strides[1:], strict=False)):
            raise ValueError("model.pyramid.strides must double from each to the next, such as [8, 16, 32].")
        return self


class RpnSettings(ConfigModel):
    anchor_scales: tuple[PositiveFloat, ...] = Field((8,), min_length=1)
    """The side lengths of the anchors, as multiples of their level's stride."""
    anchor_ratios: tuple[PositiveFloat, ...] = Field((0.5, 1, 2), min_length=1)
    """The aspect ratios of the anchors, as height divided by width."""
    rescue_iou: Fraction = 0.3
    """Anchors are positive from IoU 0.7. The best anchor of each box is also positive from this lower IoU."""
    samples: Annotated[int, Field(ge=2)] = 256
    """The number of anchors per image that are sampled for the loss. At most half of them are positive."""
    train_candidates: PositiveInt = 2000
    """The number of top-scoring anchors per level that enter NMS during training, for student and teacher."""
    test_candidates: PositiveInt = 1000
    """The number of top-scoring anchors per level that enter NMS during inference."""
    proposals: PositiveInt = 1000
    """The maximum number of proposals per image after NMS."""


class RoiSettings(ConfigModel):
    samples: Annotated[int, Field(ge=4)] = 512
    """The number of RoIs per image that are sampled for the loss."""
    positive_share: Annotated[float, Field(ge=0.25, le=1)] = 0.25
    """The maximum fraction of the sampled RoIs that are positive."""
    bins: PositiveInt = 7
    """The height and width of RoIAlign's output."""
    cells: PositiveFloat = 14
    """A RoI is pooled from the coarsest pyramid level on which its side spans at least this many cells."""
    width: PositiveInt = 1024
    """The number of units in each of the two shared fully connected layers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """The student's dropout rate after each shared fully connected layer."""
    mirror_weights: bool = False
    """Add a second set of classifier weights that applies only to images flipped by views.marked_flip."""
    class_boxes: bool = True
    """Use class-specific box regression. If false, all classes share one regressor."""


class DetectionSettings(ConfigModel):
    min_score: Fraction = 0.05
    """Only detections with a score above this threshold are returned."""
    nms_iou: Fraction = 0.5
    """Of two boxes of one class with an IoU above this threshold, NMS removes the lower-scored one."""
    refine: bool = False
    """Regress the proposals once more before the final classification and regression, so that both get more accurate
    boxes."""
    vote_iou: Fraction = 1
    """Box voting replaces each box by the score-weighted mean of the boxes with an IoU above this threshold. 1 disables
    it."""
    limit: PositiveInt = 100
    """The maximum number of detections per image. This and the RPN's limits are raised automatically for dense
    scenes."""


class DropoutSettings(ConfigModel):
    dropout: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The teacher's dropout rate during uncertainty estimation. It must be above 0, or every uncertainty would be 0."""
    passes: Annotated[int, Field(ge=2, le=1000)] = 10
    """The number of dropout passes. The uncertainty u is the variance of a class probability over them."""


class JitterSettings(ConfigModel):
    copies: Annotated[int, Field(ge=2, le=1000)] = 10
    """The number of jittered copies of each box that the teacher regresses to estimate its uncertainty."""
    noise: PositiveFloat = 0.06
    """The standard deviation of the Gaussian noise on each coordinate, as a fraction of the box's side."""


class TransformersSettings(ConfigModel):
    name: str = ""
    """The Hugging Face id or the directory of a pretrained detector to fine-tune, or "" for none. --model sets it."""
    frozen_backbone: bool = False
    """Do not train that detector's backbone, which makes a step faster."""
    class_rate: PositiveFloat = 10
    """The learning rate of its class layers, as a multiple of optimizer.rate. New classes start from random weights."""
    definition: str = ""
    """Its architecture and preprocessing as JSON. Training fills this in, so that a run and its model file are
    self-contained."""
    odds_factor: PositiveFloat = 1
    """The factor on the odds of its scores. The end of training sets it in the model file, so that the number of scores
    above 0.5 equals the number of objects."""


class DetectorSettings(ConfigModel):
    detector: str = "faster-rcnn"
    """The architecture of the detector: faster-rcnn, or transformers for a pretrained detector. That one reads only
    [model.transformers] and [model.detections]."""
    backbone: BackboneSettings = BackboneSettings()
    encoder: EncoderSettings = EncoderSettings()
    pyramid: PyramidSettings = PyramidSettings()
    rpn: RpnSettings = RpnSettings()
    roi: RoiSettings = RoiSettings()
    detections: DetectionSettings = DetectionSettings()
    transformers: TransformersSettings = TransformersSettings()

    def with_object_capacity(self, object_count: int) -> Self:
        """Return these settings with the proposal and detection limits raised for `object_count` objects per image."""
        minimums = {
            "proposals": 2 * object_count,
            "train_candidates": 5 * object_count,
            "test_candidates": 5 * object_count,
        }
        rpn = self.rpn.model_copy(update={key: max(getattr(self.rpn, key), count) for key, count in minimums.items()})
        limit = max(self.detections.limit, compute_detection_limit(object_count) * (object_count > COCO_MAX_DETECTIONS))
        return self.model_copy(update={"rpn": rpn, "detections": self.detections.model_copy(update={"limit": limit})})
