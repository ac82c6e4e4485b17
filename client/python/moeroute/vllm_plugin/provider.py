"""vLLM's own kernels behind a Router. Calls are checked, and outputs made, as native ones are."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from .. import _native
from .._api.plan import Plan
from .._api.router import Router

_MAX_ALIGNED_EXPERTS = 992


@dataclasses.dataclass
class Call:
    values: dict[str, Any]
    inputs: dict[str, Any]  # The arrays among them.
    outputs: dict[str, Any]


def _refuse(name: str, rule: str, value: object) -> NoReturn:
    raise ValueError(f"{name} must be {rule} with this vLLM's kernels, got {value!r}")


def _only(call: Call, **allowed: tuple[object, ...]) -> None:
    """Refuses a parameter that was given another value."""
    for name, values in allowed.items():
        if call.values.get(name) not in (None, *values):
            _refuse(name, repr(values[0]), call.values[name])


class _Kernel:
    """One of vLLM's operators, whose arguments differ from release to release."""

    def __init__(self, name: str) -> None:
        self._op = getattr(torch.ops._moe_C, name).default
        self._names = {argument.name for argument in self._op._schema.arguments}

    def optional(self, call: Call, **defaults: object) -> dict[str, Any]:
        """Those of these arguments that it takes. The others must have their defaults."""
        taken = {}
        for name, default in defaults.items():
            value = call.inputs.get(name, call.values.get(name))
            if name in self._names:
                if isinstance(value, torch.Tensor):  # A mask.
                    value = value.contiguous().bool()
                taken[name] = default if value is None else value
            elif name in call.inputs:
                _refuse(name, "None", "a tensor")
            else:
                _only(call, **{name: (default,)})
        return taken

    def __call__(self, *arguments: object, **optional: object) -> Any:
        return self._op(*arguments, **optional)


class VllmRouter(Router):
    def __init__(self, kernels: Path) -> None:
        super().__init__(_native.local())
        self._execute = self._provide
        try:
            torch.ops.load_library(str(kernels))
        except OSError as error:
            raise RuntimeError(f"cannot load vLLM's kernels: {error.__cause__ or error}") from error
        self._operators = {
            "GroupedTopk": (self._grouped_topk, _Kernel("grouped_topk")),
            "TopkSigmoid": (self._topk_sigmoid, _Kernel("topk_sigmoid")),
            "AlignBlockSize": (self._align, _Kernel("moe_align_block_size")),
        }

    def plan(self, *arguments: Any, **options: Any) -> Plan:
        self._refuse_operator("plan")

    def _refuse_operator(self, name: str) -> NoReturn:
        _refuse("the operator", "grouped_topk, topk_sigmoid or align_block_size", name)

    def _provide(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        if name not in self._operators:
            self._refuse_operator(name)
        if values.get("live_rows") is not None:
            _refuse("live_rows", "None", "an array")
        inputs = {key: value for key, value in values.items() if hasattr(value, "__dlpack__")}
        first = next(iter(inputs.values()), None)
        if first is None or tuple(first.shape[:1]) == (0,):
            return self._native.run(name, values)
        call = Call(values, inputs, _native.prepare(name, values))
        for field, array in (*call.inputs.items(), *call.outputs.items()):
            if not isinstance(array, torch.Tensor) or not array.is_cuda:
                _refuse(field, "a CUDA tensor", str(getattr(array, "device", type(array))))
        run, kernel = self._operators[name]
        with torch.cuda.device(first.device):
            run(kernel, call, {key: _aligned(array) for key, array in call.inputs.items()})
        return call.outputs

    @staticmethod
    def _grouped_topk(kernel: _Kernel, call: Call, inputs: Mapping[str, torch.Tensor]) -> None:
        # Its rounding is its own, whatever `precision` says.
        _only(call, scoring_func=("sigmoid", "none", 0, 1), group_score=("top2_sum",))
        if "bias" not in inputs:
            _refuse("bias", "a tensor", None)
        values = call.values
        results = kernel(
            inputs["scores"],
            values["num_expert_group"],
            values["topk_group"],
            values["topk"],
            bool(values.get("renormalize")),
            1.0 if values.get("routed_scaling_factor") is None else values["routed_scaling_factor"],
            inputs["bias"],
            int(values["scoring_func"] in ("sigmoid", 1)),
            **kernel.optional(call, is_padding=None),
        )
        for name, result in zip(("weights", "ids"), results, strict=True):
            if name in values.get("out", ()) or result.dtype != call.outputs[name].dtype:
                call.outputs[name].copy_(result)
            else:
                call.outputs[name] = result

    @staticmethod
    def _topk_sigmoid(kernel: _Kernel, call: Call, inputs: Mapping[str, torch.Tensor]) -> None:
        _only(call, select_on_logits=(False,))
        kernel(
            *(call.outputs[name] for name in ("weights", "ids", "token_expert_indices")),
            inputs["gating_output"],
            bool(call.values.get("renormalize")),
            inputs.get("bias"),
            **kernel.optional(call, routed_scaling_factor=1.0, is_padding=None),
        )

    @staticmethod
    def _align(kernel: _Kernel, call: Call, inputs: Mapping[str, torch.Tensor]) -> None:
        _only(call, map_after=(False,))
        if (experts := call.values["num_experts"]) > _MAX_ALIGNED_EXPERTS:
            _refuse("num_experts", f"at most {_MAX_ALIGNED_EXPERTS}", experts)
        names = ("sorted_token_ids", "experts_ids", "num_tokens_post_pad")
        kernel(
            inputs["topk_ids"],
            experts,
            call.values["block_size"],
            *(call.outputs[name] for name in names),
            inputs.get("expert_map"),
        )


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Its kernels take dense tensors, and read 16 bytes at a time."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
