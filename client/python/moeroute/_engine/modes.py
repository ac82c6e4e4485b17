"""The class for each value of an engine's setting."""

from .lane_mode import LaneLayer
from .layer import Layer
from .local_mode import LocalLayer
from .settings import Settings
from .shadow_mode import ShadowLayer
from .spec import LayerSpec

_CLASSES = {"local": LocalLayer, "lane": LaneLayer, "shadow": ShadowLayer}


def layer_for(spec: LayerSpec, settings: Settings) -> Layer:
    return _CLASSES[settings.mode](spec, settings)
