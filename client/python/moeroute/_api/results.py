"""What the operators return. docs/operators.md has the shapes."""

import dataclasses
from typing import NamedTuple

from .arrays import Array


class Topk(NamedTuple):
    weights: Array
    ids: Array


class FlatTopk(NamedTuple):
    weights: Array
    ids: Array
    token_expert_indices: Array


class Alignment(NamedTuple):
    sorted_token_ids: Array
    experts_ids: Array
    num_tokens_post_pad: Array


class MappedExperts(NamedTuple):
    ids: Array
    load: Array


class Placement(NamedTuple):
    physical_to_logical_map: Array
    logical_to_physical_map: Array
    logical_replica_count: Array
    balance: Array
    moves: Array


class DispatchLayout(NamedTuple):
    num_tokens_per_rank: Array
    num_tokens_per_rdma_rank: Array | None
    num_tokens_per_expert: Array
    is_token_in_rank: Array


class DispatchPlan(NamedTuple):
    counts: Array
    routed_per_rank: Array
    segment_start: Array
    expand_idx: Array
    weights: Array


class Quantized(NamedTuple):
    rows: Array
    scales: Array


class Permuted(NamedTuple):
    rows: Array  # None without hidden states.
    scales: Array  # None unless the rows are FP8.
    row_of_route: Array
    expert_of_row: Array
    expert_ends: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routes:
    """The outputs of `route`. Those of a stage that did not run are None."""

    weights: Array
    ids: Array
    sorted_token_ids: Array = None
    experts_ids: Array = None
    num_tokens_post_pad: Array = None
    load: Array = None
    num_tokens_per_rank: Array = None
    num_tokens_per_rdma_rank: Array = None
    num_tokens_per_expert: Array = None
    is_token_in_rank: Array = None
    counts: Array = None
    routed_per_rank: Array = None
    segment_start: Array = None
    expand_idx: Array = None
    dispatch_weights: Array = None
    rows: Array = None
    scales: Array = None
    row_of_route: Array = None
    expert_of_row: Array = None
    expert_ends: Array = None
    hidden_states: Array = None  # Only from a lane that carries them.
