"""The class for each value of an engine's setting."""

from .lane_mode import LaneLayer
from .layer import Layer
from .local_mode import LocalLayer
from .settings import Settings
from .shadow_mode import ShadowLayer
from .spec import LayerSpec


class CountingLayer(Layer):
    """It leaves every stage to the engine, and only counts the load."""

    stages = ()


_CLASSES = {
    "counting": CountingLayer,
    "local": LocalLayer,
    "lane": LaneLayer,
    "shadow": ShadowLayer,
}


def layer_for(spec: LayerSpec, settings: Settings) -> Layer:
    return _CLASSES[settings.mode](spec, settings)
