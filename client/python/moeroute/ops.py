"""The operators as PyTorch custom ops, which importing this puts in torch.ops.moeroute.

They run in this process, and take a Router's arguments. See docs/pytorch.md.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._api.fields import fields_of
from ._api.results import Alignment, Permuted, Topk
from ._torch import fakes, gradients
from ._torch.library import LIBRARY, declare, define, schema_of

__all__ = [
    "align_block_size",
    "append_shared_experts",
    "balanced",
    "combine",
    "dispatch_layout",
    "dispatch_plan",
    "gate",
    "grouped_topk",
    "map_experts",
    "permute",
    "quantize",
    "route",
    "topk_hash",
    "topk_sigmoid",
    "topk_softmax",
    "topk_sqrt_softplus",
]


def _define(
    name: str, first: str, fake: Callable[..., Any], formula: gradients.Formula | None = None
) -> Any:
    """With all the fields of the operator of that name. `first` is as for `schema_of`."""
    operation = name.title().replace("_", "")
    results = [field.short_name for field in fields_of(operation, "output")]
    return define(name, operation, schema_of(operation, first, "ids_dtype"), results, fake, formula)


_MASKS = "is_padding? live_rows?"

gate = _define("gate", "hidden_states gate_weight", fakes.gate, gradients.logits)
grouped_topk = _define(
    "grouped_topk",
    f"scores bias? {_MASKS} num_expert_group topk_group topk",
    lambda scores, topk, **_: fakes.chosen(scores, topk),
    gradients.selection("none"),
)
topk_sigmoid, topk_softmax, topk_sqrt_softplus = (
    _define(
        f"topk_{name}",
        f"gating_output bias? {_MASKS} topk",
        fakes.flat_topk,
        gradients.selection(name.replace("_", "")),
    )
    for name in ("sigmoid", "softmax", "sqrt_softplus")
)
topk_hash = _define(
    "topk_hash",
    f"gating_output input_ids tid2eid {_MASKS}",
    lambda gating_output, tid2eid, **_: fakes.chosen(gating_output, tid2eid.shape[1]),
    gradients.selection("sqrtsoftplus"),
)
balanced = define(
    "balanced",
    "Balanced",
    "Tensor like, " + schema_of("Balanced", "num_experts topk ep_size", "num_tokens ids_dtype"),
    Topk._fields,
    lambda like, topk, **_: fakes.chosen(like, topk),
    renamed={"like": ""},
    derived=[("num_tokens", "like", 0)],
)
map_experts = _define(
    "map_experts",
    f"topk_ids logical_to_physical_map logical_replica_count {_MASKS} num_physical_experts",
    lambda topk_ids, num_physical_experts, **_: (
        topk_ids.new_empty(topk_ids.shape),
        fakes.ints(topk_ids, num_physical_experts),
    ),
)
append_shared_experts = _define(
    "append_shared_experts",
    f"topk_weights topk_ids {_MASKS} num_experts",
    fakes.appended,
    gradients.appended,
)
dispatch_layout = _define("dispatch_layout", "topk_ids num_experts ep_size", fakes.dispatch_layout)
dispatch_plan = _define(
    "dispatch_plan",
    "topk_ids topk_weights ffn_size expert_per_rank",
    fakes.dispatch_plan,
    gradients.dispatched,
)
_ALIGN_FIRST = "topk_ids expert_map? live_rows? num_experts block_size"
align_block_size = _define("align_block_size", _ALIGN_FIRST, fakes.alignment)

quantize = _define("quantize", "hidden_states", fakes.quantized)
_PERMUTE_FIRST = "hidden_states? topk_ids scales? expert_map? live_rows? num_experts block_size"
permute = _define("permute", _PERMUTE_FIRST, fakes.permuted, gradients.permuted)
_combine = define(
    "_combine",
    "Combine",
    schema_of("Combine", "rows"),
    ["hidden_states"],
    fakes.combined,
    gradients.combined,
)


def _flattened(rows: Tensor, *others: Tensor | None, scale: float = 1.0) -> Any:
    """The kernel takes a matrix."""
    if rows.ndim == 3 and all(each is None for each in others[1:2]):
        return _combine(rows.flatten(0, 1), *others, topk=rows.shape[1], scale=scale)
    return _combine(rows, *others, scale=scale)


combine = declare("combine", schema_of("Combine", "rows", "topk"), 1, None)
LIBRARY.impl("combine", _flattened, "CompositeImplicitAutograd")


# The stages of `route` that only a Router has, and the expert count, which the tensors give.
_NOT_IN_AN_OP = """
    num_experts layer hash_routing input_ids tid2eid balanced topn_per_rank ep_size ep_rank
    replica_choice record_load shared_per_rank dispatch_layout dispatch_plan
"""
_ONLY_FOR_PLUGINS = """
    ids_dtype logical_to_physical_map logical_replica_count num_physical_experts permute
    num_local_experts group_size power_of_two transposed_scales skip_padding num_shared_experts
    shared_weight
"""
_ROUTE_FIRST = f"""
    logits? bias? {_MASKS} expert_map? hidden_states? gate_weight? gate_bias? expert_scale?
    replay_ids? topk
"""
_EXPERTS = [("config.num_experts", "logits", 1), ("config.num_experts", "gate_weight", 0)]
route = define(
    "route",
    "Route",
    schema_of("Route", _ROUTE_FIRST, _NOT_IN_AN_OP + _ONLY_FOR_PLUGINS),
    Topk._fields + Alignment._fields,
    fakes.route,
    gradients.selection("softmax"),
    derived=_EXPERTS,
)


def _for_plugins(
    name: str,
    operation: str,
    first: str,
    results: tuple[str, ...],
    into: dict[str, str],
    **more: Any,
) -> Any:
    """One that can write outputs into an engine's memory. Nothing traces it, and it has no
    gradient, which would cost the host time outside inference mode."""
    written = [f"Tensor({alias}!)? {each}=None" for alias, each in zip("abcd", into, strict=False)]
    schema = schema_of(operation, first, more.pop("without", ""), ", ".join(written))
    return define(name, operation, schema, results, None, renamed=into, **more)


_ROOM_TO_ALIGN = {"sorted_into": "out.sorted_token_ids", "experts_into": "out.experts_ids"}
_align_into = _for_plugins(
    "_align_into", "AlignBlockSize", _ALIGN_FIRST, Alignment._fields, _ROOM_TO_ALIGN
)
_ROUTED = Topk._fields + Alignment._fields + Permuted._fields
_inference_route = _for_plugins(
    "_inference_route",
    "Route",
    _ROUTE_FIRST,
    _ROUTED,
    {"into": "out.rows", "ids_into": "out.ids", **_ROOM_TO_ALIGN},
    without=_NOT_IN_AN_OP,
    derived=_EXPERTS,
)
_permute_into = _for_plugins(
    "_permute_into", "Permute", _PERMUTE_FIRST, Permuted._fields, {"into": "out.rows"}
)
_combine_into = _for_plugins("_combine_into", "Combine", "rows", (), {"into": "out.hidden_states"})
