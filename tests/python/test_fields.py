"""Python's lists of fields are held to the operators' own."""

import dataclasses
import typing

import pytest
import torch

import moeroute
from moeroute import ops
from moeroute._api import keywords, results
from moeroute._api.fields import fields_of


def names(operation, *roles):
    return [field.name for field in fields_of(operation, *roles)]


def test_the_keywords_of_route_are_its_fields():
    parameters = {name for name in names("Route", "parameter") if "." not in name}
    assert {"logits", *keywords.Inputs.__annotations__} == set(names("Route", "input"))
    assert {"bias", *keywords.Constants.__annotations__} == set(names("Route", "constant"))
    assert {"bias", *keywords.Stages.__annotations__} == {*names("Route", "constant"), *parameters}


def test_a_keywords_type_is_its_fields():
    hints = typing.get_type_hints(keywords.Stages) | typing.get_type_hints(moeroute.RouterConfig)
    for field in fields_of("Route", "parameter"):
        hint = hints[field.short_name]
        assert hint is typing.Any or field.type == (typing.get_args(hint) or [hint])[0].__name__


def test_router_config_has_the_same_fields_and_defaults():
    listed = {
        field.short_name: field.default
        for field in fields_of("Route", "parameter")
        if field.name.startswith("config.")
    }
    assert vars(moeroute.RouterConfig(num_experts=0, topk=0)) == listed


@pytest.mark.parametrize(
    ("operation", "result"),
    [
        ("GroupedTopk", results.Topk),
        ("TopkSigmoid", results.FlatTopk),
        ("AlignBlockSize", results.Alignment),
        ("MapExperts", results.MappedExperts),
        ("DispatchLayout", results.DispatchLayout),
        ("DispatchPlan", results.DispatchPlan),
        ("Rebalance", results.Placement),
        ("Quantize", results.Quantized),
        ("Permute", results.Permuted),
    ],
)
def test_a_result_has_its_operators_outputs_in_order(operation, result):
    assert [f"out.{name}" for name in result._fields] == names(operation, "output")


def test_routes_has_the_outputs_of_route_and_an_exchanges_tokens():
    ours = [f"out.{field.name}" for field in dataclasses.fields(moeroute.Routes)]
    assert ours == [*names("Route", "output"), "out.hidden_states"]


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("gate", "hidden_states gate_weight gate_bias"),
        ("grouped_topk", "scores bias is_padding live_rows"),
        ("topk_hash", "gating_output input_ids tid2eid is_padding live_rows"),
        ("balanced", "like live_rows"),
        ("dispatch_plan", "topk_ids topk_weights live_rows"),
        ("align_block_size", "topk_ids expert_map live_rows"),
        (
            "route",
            "logits bias is_padding live_rows expert_map hidden_states gate_weight gate_bias "
            "expert_scale replay_ids",
        ),
    ],
)
def test_an_ops_positional_arguments_keep_their_order(name, tensors):
    arguments = getattr(ops, name)._schema.arguments
    assert [each.name for each in arguments if not each.kwarg_only] == tensors.split()
    assert getattr(torch.ops.moeroute, name).default is getattr(ops, name)
