"""Tells `_engine` which of vLLM's steps serve requests, and whose load they are.

vLLM has no hook for either, so these are wrapped:

    WorkerWrapperBase.execute_model  which only the scheduler's steps pass
    EplbState.add_model              for the placement, under expert-parallel load balancing
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from vllm.distributed.eplb.eplb_state import EplbState
from vllm.v1.worker.worker_base import WorkerWrapperBase

from .._engine import settings
from .._engine.load import Load
from .._engine.signatures import signature_mismatch
from .config import LOG


class Running:
    tokens = 0  # Of the requests in the step that this worker is running.


def start(engine: Any, server: str | None) -> None:
    """Without MOEROUTE_METRICS the load goes to `server`, unless that is None."""
    where = settings.metrics() or server
    if where is not None and Load.current is None:
        Load.current = Load(where, getattr(engine.model_config, "served_model_name", ""), LOG)


def _counting(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def execute_model(worker: Any, scheduler_output: Any) -> Any:
        Running.tokens = tokens = scheduler_output.total_num_scheduled_tokens
        try:
            with Load.current.step(tokens) if Load.current and tokens else contextlib.nullcontext():
                return stock(worker, scheduler_output)
        finally:
            Running.tokens = 0

    return execute_model


def _sharing_placement(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def add_model(state: Any, model: Any, *more: Any, **named: Any) -> None:
        stock(state, model, *more, **named)
        own = next(each for each in state.model_states.values() if each.model is model)
        for layer in model.moe_layers:
            vars(layer)["_moeroute_eplb"] = own

    return add_model


def install() -> None:
    if reason := signature_mismatch(
        WorkerWrapperBase, "execute_model", "self, scheduler_output"
    ) or signature_mismatch(EplbState, "add_model", "self, model, ..."):
        LOG.warning("moeroute counts no load, as it does not fit this vLLM: %s", reason)
        return
    WorkerWrapperBase.execute_model = _counting(WorkerWrapperBase.execute_model)
    EplbState.add_model = _sharing_placement(EplbState.add_model)
