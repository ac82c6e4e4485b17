import dataclasses
import json
import operator
import os
from collections.abc import Mapping
from typing import Any

from .. import _native


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How a MoE layer chooses its experts. With more than one group, grouped_topk's rules apply."""

    num_experts: int
    topk: int
    num_expert_group: int = 1
    topk_group: int = 1
    scoring_func: str = "softmax"
    group_score: str | None = None
    renormalize: bool = False
    routed_scaling_factor: float = 1.0
    select_on_logits: bool = False
    hash_routing: bool = False
    renormalize_epsilon: float = 0.0
    renormalize_floor: float = 0.0
    rule: str = "topk"
    jitter: float = 0.0
    num_shared_logits: int = 0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    needs_expert_scale: bool = False

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], layer: int | None = None) -> "RouterConfig":
        """Reads a Hugging Face config.json, or the one in a model's folder.

        Refuses a dense model, and a model_type whose router is not known. Without `layer`, gives
        the router of the layers that rank their experts; with it, refuses a layer that is not MoE.
        """
        return cls(**_native.read_config(os.fsencode(path), _checked(layer)))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], layer: int | None = None) -> "RouterConfig":
        """The same from such a file's fields, as `model.config.to_dict()` gives them."""
        if not isinstance(fields, Mapping):
            raise ValueError(
                f"fields must be a dict, as from config.to_dict(), got {type(fields).__name__}"
            )
        text = json.dumps(fields, skipkeys=True, default=_plain)
        return cls(**_native.parse_config(text, _checked(layer)))


def _checked(layer: Any) -> int | None:
    if layer is None:
        return None
    if not hasattr(layer, "__index__") or not -(2**63) <= layer < 2**63:
        raise ValueError(f"layer must be a 64-bit integer, got {layer!r}")
    return operator.index(layer)


def _plain(value: Any) -> Any:
    """What JSON has no form for."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def config_fields(config: RouterConfig) -> dict[str, Any]:
    if not isinstance(config, RouterConfig):
        raise ValueError(f"config must be a RouterConfig, got {type(config).__name__}")
    return vars(config)
