"""All that the connector takes over in afd-plugin.

It is registered in place of the NCCL connector, and is that connector where the workers share no
memory. afd-plugin has no hook for the end of a step or for a reload, so these are wrapped:

    vLLM's choice of a default batch size                   to fit many workers into one FFN step
    the attention runner's execute_model and sample_tokens  to fail a step that lost an FFN output
    the FFN runner's reload_weights                         to give the server the new gates
    AFDConnectorFactory.create_connector                    to warn of another connector
"""

import functools
import importlib.metadata
import traceback
from collections.abc import Callable
from typing import Any

import torch
from afd_plugin.config import parse_optional_afd_config
from afd_plugin.connectors import AFDConnectorFactory
from afd_plugin.connectors import metadata as messages
from afd_plugin.connectors.base import AFDControlPlane
from afd_plugin.connectors.gpu.p2p import P2pNcclAFDConnector
from torch import Tensor
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.outputs import AsyncModelRunnerOutput

from ..._engine.signatures import signature_mismatch
from .. import refresh
from ..config import LOG
from .attention import Attention
from .ffn import Ffn, Shape
from .rendezvous import HOST, Json, Rendezvous, Worker

_SIGNATURES = {
    "__init__": "self, rank, local_rank, vllm_config, afd_config, role_rank",
    "init_afd_connector": "self",
    "send_attn_output": "self, hidden_states, context, kwargs",
    "recv_ffn_output": "self, ref_tensor, ubatch_idx, kwargs",
    "recv_attn_output": "self, ubatch_idx, kwargs",
    "send_ffn_output": "self, ffn_output, context, kwargs",
}


_DEFAULT_SIZES = "_set_default_max_num_seqs_and_batched_tokens_args"
# More tokens than these make an FFN worker's step no more efficient, and each takes memory.
_TOKENS_OF_AN_FFN_STEP = 16_384
_LEAST_TOKENS_OF_A_SOURCE = 2048  # vLLM's own default for a small GPU.


def why_unsupported() -> str:
    """Why the connector cannot stand in for this afd-plugin's, if so."""
    reasons = [signature_mismatch(P2pNcclAFDConnector, *each) for each in _SIGNATURES.items()]
    reasons.append(signature_mismatch(EngineArgs, _DEFAULT_SIZES, "self, ..."))
    return next(filter(None, reasons), "")


def _checked(result: Any) -> Any:
    """No token leaves the worker until its step is known to be whole."""
    if end := Attention.current:
        if isinstance(result, AsyncModelRunnerOutput):
            result.get_output = _then(_checked, result.get_output)
        else:
            end.check()
    return result


def _then(after: Callable[[Any], Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*arguments: Any, **options: Any) -> Any:
        return after(stock(*arguments, **options))

    return call


@functools.cache
def _wrap_runners() -> None:
    from afd_plugin.v1.worker.attention_model_runner import AFDAttentionModelRunner
    from afd_plugin.v1.worker.ffn_model_runner import GPUFFNModelRunner

    for runner, name, after in (
        (AFDAttentionModelRunner, "execute_model", _checked),
        (AFDAttentionModelRunner, "sample_tokens", _checked),
        (GPUFFNModelRunner, "reload_weights", lambda _: refresh()),
    ):
        setattr(runner, name, _then(after, getattr(runner, name)))


def _sharing_the_ffn_step(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def set_defaults(arguments: Any, *given: Any, **named: Any) -> None:
        is_default = arguments.max_num_batched_tokens is None
        stock(arguments, *given, **named)
        afd = parse_optional_afd_config(arguments.additional_config, validate=False)
        if not (
            is_default and arguments.enable_chunked_prefill and afd and afd.role == "attention"
        ):
            return
        share = _TOKENS_OF_AN_FFN_STEP * afd.num_ffn_ranks // max(afd.num_attention_ranks, 1)
        share = max(share, _LEAST_TOKENS_OF_A_SOURCE, arguments.max_num_seqs)
        if share < arguments.max_num_batched_tokens:
            LOG.info("moeroute sets --max-num-batched-tokens to %d, this worker's share", share)
            arguments.max_num_batched_tokens = share

    return set_defaults


def _why_unchecked() -> str:
    """An attention runner opens its own connector. Only one that is wrapped fails a lost step."""
    from afd_plugin.v1.worker.attention_model_runner import AFDAttentionModelRunner

    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    if any(isinstance(each, AFDAttentionModelRunner) for each in callers):
        return ""
    return "its runner is no AFDAttentionModelRunner"


def _refuse_unknown(method: str, given: dict[str, Any], *known: str) -> None:
    """Warm-up calls each method, so this ends the start."""
    for name, value in given.items():
        if name not in known and value is not None and value is not False:
            raise ValueError(
                f"{method} must be given nothing but ({', '.join(known)}) with MOEROUTE_AFD=1, got "
                f"{name}: moeroute does not fit this afd-plugin or model"
            )


class _AttentionSteps(AFDControlPlane):
    def __init__(self, end: Attention) -> None:
        self._end = end

    def update_state_from_dp_metadata(self, payload: Any) -> None:
        """A source takes its sizes from its tensors."""

    def send_dp_metadata_list(self, payload: Any) -> None:
        self._end.begin_step(messages.encode_control_payload(payload).decode())

    def recv_dp_metadata_list(self) -> Any:
        raise RuntimeError("only an FFN worker receives steps, got an attention worker")


class _FfnSteps(AFDControlPlane):
    def __init__(self, end: Ffn, sources: list[Worker], attention_size: int) -> None:
        self._end, self._sources, self._attention_size = end, sources, attention_size

    def _rows(self, sizes: Any) -> list[int]:
        """Tensor-parallel workers share a count, and one with no tokens still sends a row."""
        counts = sizes.num_tokens_across_dp_cpu.tolist()
        places = (each.rank * len(counts) // self._attention_size for each in self._sources)
        return [max(counts[place], 1) for place in places]

    def _by_micro_batch(self, payload: Any) -> dict[int, list[int]]:
        return {at: self._rows(each) for at, each in payload.dp_metadata_list.items()}

    def update_state_from_dp_metadata(self, payload: Any) -> None:
        self._end.prepare(self._by_micro_batch(payload))

    def send_dp_metadata_list(self, payload: Any) -> None:
        raise RuntimeError("only an attention worker begins steps, got an FFN worker")

    def recv_dp_metadata_list(self) -> Any:
        payload = messages.decode_control_payload(self._end.next_step().encode())
        self._end.rows = self._by_micro_batch(payload)
        return payload


def _warn_if_another(connector: Any) -> Any:
    if not isinstance(connector, Connector):
        LOG.warning(
            "moeroute carries no tokens, as afd-plugin's connector is a %s",
            type(connector).__name__,
        )
    return connector


@functools.cache
def install() -> None:
    setattr(EngineArgs, _DEFAULT_SIZES, _sharing_the_ffn_step(getattr(EngineArgs, _DEFAULT_SIZES)))
    AFDConnectorFactory.create_connector = _then(
        _warn_if_another, AFDConnectorFactory.create_connector
    )


class Connector(P2pNcclAFDConnector):
    # Both stay None where the transport is afd-plugin's own.
    _attention: Attention | None = None
    _ffn: Ffn | None = None

    def _terms(self) -> Json:
        model, config = self.vllm_config.model_config, self.afd_config
        packages = ("moeroute", "vllm-afd-plugin", "vllm")
        of_afd = ("num_attention_ranks", "num_ffn_ranks", "compute_gate_on_attention")
        of_model = ("hidden_size", "num_hidden_layers", "n_routed_experts", "first_k_dense_replace")
        return {
            **{f"the release of {each}": importlib.metadata.version(each) for each in packages},
            **{name: getattr(config, name) for name in of_afd},
            **{name: getattr(model.hf_text_config, name, None) for name in of_model},
            "dtype": str(model.dtype).removeprefix("torch."),
            "enforce_eager": model.enforce_eager,
        }

    def init_afd_connector(self) -> None:
        if self.is_initialized:
            return
        _wrap_runners()
        if reason := self._meet():
            self.close()
            LOG.warning("moeroute routes locally, and leaves the tokens to NCCL: %s", reason)
            super().init_afd_connector()
        else:
            # So that vLLM's cache of compiled models tells the two transports apart.
            self.vllm_config.additional_config["moeroute_afd"] = True
            self._initialized = True

    def _meet(self) -> str:
        """Opens this worker's end, or says why the workers cannot all share memory."""
        if self.attn_size % self.ffn_size:
            return (
                f"{self.attn_size} attention workers are no multiple of {self.ffn_size} FFN workers"
            )
        config, me = self.afd_config, Worker(self.afd_config.role, self.role_rank)
        ffns = [Worker("ffn", rank) for rank in range(self.ffn_size)]
        attentions = [Worker("attention", rank) for rank in range(self.attn_size)]
        ratio = self.attn_size // self.ffn_size
        ffn = me if me.role == "ffn" else ffns[me.rank // ratio]
        sources = attentions[ffn.rank * ratio :][:ratio]
        device = self.vllm_config.device_config.device
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device())

        LOG.info("%s waits for peers with MOEROUTE_AFD=1 at %s:%d", me, config.host, config.port)
        self._rendezvous = rendezvous = Rendezvous(config.host, config.port, me)
        own_sizes = {
            "max_tokens": self.vllm_config.scheduler_config.max_num_batched_tokens,
            "micro_batches": max(self.vllm_config.parallel_config.num_ubatches, 1),
        }
        sizes = rendezvous.arrive([*ffns, *attentions], self._terms(), own_sizes)

        if me == ffn:
            most = {name: max(sizes[each][name] for each in sources) for name in own_sizes}
            self._ffn = Ffn(me, device)
            try:
                offer = self._ffn.open(self.vllm_config, config, Shape(ratio, **most))
            except (OSError, RuntimeError, ValueError) as error:
                offer = {"error": f"{me} could not open its lanes: {error}"}
            rendezvous.say("offer", offer)
        with rendezvous.refusing_together():
            offers = {each: rendezvous.hear("offer", each) for each in ffns}
            for each in offers.values():
                if "error" in each:
                    raise ValueError(each["error"])

        if me != ffn and (reason := _why_unchecked()):
            rendezvous.say("obstacle", f"{me} could not tell of a lost step: {reason}")
        elif me != ffn:
            try:
                self._attention = Attention(ffn, offers[ffn], sources.index(me), device)
            except (OSError, RuntimeError, ValueError) as error:
                rendezvous.say("obstacle", f"{me} cannot reach the memory of {ffn}: {error}")
            else:
                rendezvous.say("obstacle", "")
        for worker in attentions:
            if obstacle := rendezvous.hear("obstacle", worker):
                return str(obstacle)

        if self._attention:
            self._attention.start(me, config.host, offers[ffn]["port"])
            self.control_plane: Any = _AttentionSteps(self._attention)
        if self._ffn:
            callers = sources + ffns[1:] * (me == HOST)
            self._ffn.start(callers, config.host, offers[HOST]["port"])
            self.control_plane = _FfnSteps(self._ffn, sources, self.attn_size)

        return ""

    def close(self) -> None:
        if end := self._attention or self._ffn:
            end.close()
        self._attention = self._ffn = None
        super().close()

    def send_attn_output(self, hidden_states: Tensor, context: Any, **kwargs: Any) -> None:
        if self._attention is None:
            super().send_attn_output(hidden_states, context, **kwargs)
        else:
            _refuse_unknown("send_attn_output", kwargs, "router_logits")
            layer = context.metadata.layer_idx
            torch.ops.moeroute_afd.send(hidden_states, kwargs.get("router_logits"), layer)

    def recv_ffn_output(self, ref_tensor: Tensor, ubatch_idx: int = 0, **kwargs: Any) -> Any:
        if self._attention is None:
            return super().recv_ffn_output(ref_tensor, ubatch_idx, **kwargs)
        _refuse_unknown("recv_ffn_output", kwargs)
        torch.ops.moeroute_afd.receive(ref_tensor)
        return ref_tensor

    def recv_attn_output(self, ubatch_idx: int = 0, **kwargs: Any) -> Any:
        if self._ffn is None:
            return super().recv_attn_output(ubatch_idx, **kwargs)
        _refuse_unknown("recv_attn_output", kwargs, "routing_spec")
        hidden_states, logits, rows = self._ffn.receive(ubatch_idx)
        context = messages.AFDTransferContext(messages.AFDTransferMetadata(0, ubatch_idx, rows))
        return messages.AFDA2FTransferPayload(hidden_states, context, logits)

    def send_ffn_output(self, ffn_output: Tensor, context: Any, **kwargs: Any) -> None:
        if self._ffn is None:
            super().send_ffn_output(ffn_output, context, **kwargs)
        else:
            _refuse_unknown("send_ffn_output", kwargs)
            self._ffn.reply(context.metadata.stage_idx, ffn_output)
