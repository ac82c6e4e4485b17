"""What advice and placements need of a model, from its config.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from .. import _native
from . import reading


class Model(NamedTuple):
    """kernels/config/read_router.h has the meanings."""

    experts: int
    topk: int
    layers: int
    prediction_layers: int
    moe_layers: list[int]
    expert_inputs: int = 0
    expert_width: int = 0
    gated: bool = True
    weight_bits: int = 16
    compute_bits: int = 16

    @property
    def expert_weights(self) -> int:
        return (3 if self.gated else 2) * self.expert_inputs * self.expert_width

    @property
    def expert_bytes(self) -> int:
        return self.expert_weights * self.weight_bits // 8

    def layers_of_rows(self, rows: int) -> list[int]:
        """For a file that does not say: its rows are all the layers, or else the MoE layers."""
        predicting = list(range(self.layers, self.layers + self.prediction_layers))
        orders = [list(range(self.layers)), self.moe_layers]
        # A server's load ends at the last layer that has routes.
        for candidates in (
            orders,
            [each + predicting for each in orders],
            [orders[0][: self.moe_layers[-1] + 1]],
        ):
            fitting = [each for each in candidates if len(each) == rows]
            if fitting and fitting[0] == fitting[-1]:
                return fitting[0]
        raise ValueError(
            f"it does not number its layers, so it must have a row for each of the model's "
            f"{self.layers} layers or {len(self.moe_layers)} MoE layers, but has {rows}"
        )


def _bits(fields: dict[str, Any]) -> tuple[int, int]:
    """Of the experts' weights, and of their products' operands."""
    fields = fields | (fields.get("text_config") or {})
    scheme = fields.get("quantization_config") or {}
    method = str(scheme.get("quant_algo") or scheme.get("quant_method")).lower()
    compute = 8 if "fp8" in method else 16
    weights = 4 if "fp4" in method or fields.get("expert_dtype") == "fp4" else compute
    for group in (scheme.get("config_groups") or {}).values():
        weights = min(weights, group["weights"]["num_bits"])
        compute = min(compute, max((group.get("input_activations") or {}).get("num_bits", 16), 8))
    return int(scheme.get("bits", weights)), compute


def parse(text: bytes) -> Model:
    model = Model(**_native.parse_shape(text))
    if not model.moe_layers:
        raise ValueError("none of its layers has experts")
    weight_bits, compute_bits = _bits(json.loads(text))
    return model._replace(weight_bits=weight_bits, compute_bits=compute_bits)


def of_config(config: Any) -> Model:
    """From an engine's transformers config."""
    return parse(json.dumps(config.to_dict(), default=str).encode())


def read(path: Path) -> Model:
    with reading.refusing("--config must be a MoE model's config.json, or its folder", str(path)):
        return parse((path / "config.json" if path.is_dir() else path).read_bytes())
