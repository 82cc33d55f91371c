"""Settings of the post-refinement classifier (PRC)."""

from typing import Annotated

from pydantic import Field, PositiveInt

from cucssod.settings import ConfigModel

CropSide = Annotated[int, Field(ge=16, le=512, multiple_of=8)]


class RefinerSettings(ConfigModel):
    crop: tuple[CropSide, CropSide] = (32, 64)
    """The width and height of a crop. They are swapped or made equal to suit the aspect ratio of the labelled boxes."""
    width: PositiveInt = 128
    """The number of units in the hidden layer, whose means the generator's feature matching loss uses."""
