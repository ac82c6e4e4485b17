"""Tries one of transformers' routers beside moeroute's.

They differ from family to family and release to release. A trial shows whether the two agree, in
what order and dtypes it returns its results, and whether it leaves their scale to its caller. It is
made on a copy with random float32 weights, since real ones may be zeros, quantised or elsewhere.
"""

import collections
import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import RouterConfig
from .routers import RESULTS, Inputs, Reader, parts_of

_TOKENS = 256
_TIE = 1e-4  # Of logits whose spread is 1.


class Unfit(Exception):
    """Says why there can be no stand-in for a router."""


class Fit(NamedTuple):
    reader: Reader
    results: list[tuple[str, torch.dtype | None]]  # A dtype of None is the input's.
    trains_otherwise: bool  # In training it adds noise, or keeps statistics.


def _random_like(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.to("cpu", copy=True)
    drawn = torch.empty(tensor.shape, dtype=torch.float32)
    if "bias" in name:
        return drawn.normal_(std=0.02)
    return (
        drawn.normal_(std=drawn.shape[1] ** -0.5) if drawn.ndim == 2 else drawn.uniform_(0.5, 1.5)
    )


def _copy_of(module: Any, is_router: bool = True) -> Any:
    if not is_router and hasattr(module, "in_features"):
        made = nn.Linear(
            module.in_features,
            module.out_features,
            getattr(module, "bias", None) is not None,
            dtype=torch.float32,
        )
        made.weight.data = _random_like("weight", made.weight)
        return made
    made = copy.copy(module)
    for name, value in vars(module).items():
        if name.endswith("_hooks"):
            vars(made)[name] = collections.OrderedDict()
        elif isinstance(value, Tensor):
            vars(made)[name] = _random_like(name, value)
    for kind in ("_parameters", "_buffers"):
        tensors = vars(module)[kind].items()
        vars(made)[kind] = {
            name: None if each is None else _random_like(name, each) for name, each in tensors
        }
    made._modules = {name: _copy_of(each, False) for name, each in parts_of(module).items()}
    return made


def _arguments(module: Any, reader: Reader) -> list[Tensor]:
    experts = reader.config.num_experts
    if reader.takes_logits:
        return [torch.randn(_TOKENS, experts, dtype=torch.float32)] * len(reader.parameters)
    gate = getattr(module, reader.gate_name) if reader.gate_name else module
    first = torch.randn(_TOKENS, gate.weight.shape[1], dtype=torch.float32)
    if "input_ids" in reader.parameters:
        return [first, torch.arange(_TOKENS) % len(module.tid2eid)]
    if not reader.parameters[-1].endswith("bias"):
        return [first]
    bias = torch.randn(experts, dtype=torch.float32) / 10 * getattr(module, "use_expert_bias", True)
    # One that has a gate as a module of its own wants a batch dimension.
    return [first[None] if reader.gate_name else first, bias]


def _ids_among(results: list[Tensor], topk: int) -> Tensor:
    ids = next((each for each in results if not each.is_floating_point()), None)
    return results[0].topk(topk).indices if ids is None else ids


def _agrees(reader: Reader, inputs: Inputs, their_ids: Tensor) -> bool:
    """Whether they choose our experts, or those that a nudge would make ours."""
    nudge = torch.zeros_like(inputs.logits).scatter(1, their_ids.long(), _TIE)
    rows = [
        (
            reader.route(inputs._replace(logits=each))[1][:, : reader.config.topk].sort().values
            == their_ids.sort().values
        ).all(1)
        for each in (inputs.logits, inputs.logits + nudge)
    ]
    return bool((rows[0] | rows[1]).all())


def _names(reader: Reader, inputs: Inputs, theirs: list[Tensor], ids: Tensor) -> list[str]:
    """Which of our results each of theirs is, given their ids. Empty for one that is none."""
    ours = inputs.logits, *reader.route(inputs, ids)

    def is_same(name: str, other: Tensor) -> bool:
        mine = reader.result(name, *ours)
        if mine.shape != other.shape or mine.is_floating_point() != other.is_floating_point():
            return False
        return torch.allclose(
            mine.double(), other.double(), rtol=1e-3, atol=0 if name == "ids" else 1e-4
        )

    return [next((name for name in RESULTS if is_same(name, each)), "") for each in theirs]


def _fit(original: nn.Module, config: RouterConfig) -> Fit:
    module = _copy_of(original).eval()
    reader = Reader(original, config)
    arguments = _arguments(module, reader)

    def run(dtype: torch.dtype = torch.float32) -> list[Tensor]:
        given = (
            each.to(dtype, copy=True) if each.is_floating_point() else each for each in arguments
        )
        return list(getattr(type(module), reader.method)(module, *given))

    theirs = run()
    ids = _ids_among(theirs, config.topk)
    inputs = reader.inputs(module, *arguments[: 1 if reader.takes_logits else None])
    if ids.shape != (_TOKENS, config.topk) or not _agrees(reader, inputs, ids):
        raise Unfit("its experts are not those that its config describes")
    for scale in (config.routed_scaling_factor, 1.0, 1 / config.topk):
        reader.config = dataclasses.replace(config, routed_scaling_factor=scale)
        names = _names(reader, inputs, theirs, ids)
        if all(names) and {"weights", "dense_weights"} & set(names):
            break
    else:
        raise Unfit("its results are not those that its config describes")

    def state() -> list[Tensor]:
        return [torch.get_rng_state(), *(each.clone() for each in module.buffers())]

    before = [*theirs, *state()]
    module.train()
    trains_otherwise = not all(map(torch.equal, before, [*run(), *state()]))
    module.eval()
    # In 16 bits it shows which results it keeps in float32. Some routers want a float32 gate.
    try:
        module.bfloat16()
        narrow = run(torch.bfloat16)
    except RuntimeError:
        module.float()
        narrow = run(torch.bfloat16)
    dtypes = [None if each.dtype == torch.bfloat16 else each.dtype for each in narrow]
    return Fit(reader, list(zip(names, dtypes, strict=True)), trains_otherwise)


def fit(module: nn.Module, config: RouterConfig) -> Fit:
    """It leaves the caller's random numbers as they were."""
    with (
        torch.random.fork_rng([]),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        try:
            return _fit(module, config)
        except (AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise Unfit(f"it is not built as those that moeroute knows ({error})") from error
