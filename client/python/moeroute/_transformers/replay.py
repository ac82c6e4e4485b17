"""Lays recorded experts over a batch: a recording's, or those that vLLM or SGLang has returned."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Batch(NamedTuple):
    size: int
    tokens: int
    start: int = 0  # So many tokens are in the cache.
    mask: Tensor | None = None  # False for padding.
    positions: Tensor | None = None
    input_ids: Tensor | None = None
    cache: Any = None

    @staticmethod
    def of(arguments: dict[str, Any]) -> "Batch":
        """From those of a model's `forward`."""
        input_ids, cache = arguments.get("input_ids"), arguments.get("past_key_values")
        first = arguments.get("inputs_embeds") if input_ids is None else input_ids
        if first is None:
            raise ValueError("input_ids or inputs_embeds must be given, got neither")
        size, tokens = first.shape[:2]

        def by_token(name: str) -> Tensor | None:
            value = arguments.get(name)
            return (
                value[:, -tokens:].expand(size, -1)
                if isinstance(value, Tensor) and value.ndim == 2
                else None
            )

        mask, start = (
            by_token("attention_mask"),
            0 if cache is None else int(cache.get_seq_length()),
        )
        return Batch(
            size,
            tokens,
            start,
            None if mask is None else mask != 0,
            by_token("position_ids"),
            input_ids,
            cache,
        )

    def sequences(self, packed: bool) -> list[np.ndarray[Any, Any]]:
        """Each one's tokens, as places in the flattened batch. A packed one's positions rise."""
        kept = (
            np.ones((self.size, self.tokens), bool)
            if self.mask is None
            else self.mask.numpy(force=True)
        )
        rows = [row * self.tokens + np.flatnonzero(each) for row, each in enumerate(kept)]
        if not packed or self.positions is None:
            return rows
        positions = self.positions.flatten().numpy(force=True)
        return [
            part
            for each in rows
            for part in np.split(each, np.flatnonzero(np.diff(positions[each]) <= 0) + 1)
        ]


class Sizes(NamedTuple):
    numbers: Sequence[int]  # Of the MoE layers.
    layers: int  # The dense ones too.
    topks: Sequence[int]  # By MoE layer.
    experts: int


def _as_tensor(given: Any, sizes: Sizes) -> Tensor:
    """vLLM's server gives a .npy file in base64. SGLang's gives int32 values, with no shape."""
    if isinstance(given, str | bytes):
        try:
            content = base64.b64decode(given, validate=True)
            is_npy = content.startswith(b"\x93NUMPY")
            given = np.load(io.BytesIO(content)) if is_npy else np.frombuffer(content, "<i4")
        except (ValueError, EOFError) as error:
            raise ValueError(
                f"ids must be an engine's base64, got {given[:20]!r}: {error}"
            ) from None
    if isinstance(given, Tensor) and given.dtype not in (torch.uint16, torch.uint32):
        ids, kind = given, "f" if given.is_floating_point() or given.dtype == torch.bool else "i"
    else:
        array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
        kind = array.dtype.kind
        ids = (
            torch.from_numpy(array.astype(np.int32 if array.itemsize < 4 else np.int64))
            if kind in "iu"
            else given
        )
    if kind not in "iu":
        raise ValueError(
            f"ids must be integers, got {getattr(given, 'dtype', type(given).__name__)}"
        )
    row = sizes.layers, max(sizes.topks)
    return ids.view(-1, *row) if ids.ndim == 1 and len(ids) % (row[0] * row[1]) == 0 else ids


def _checked(ids: Tensor, sizes: Sizes) -> Tensor:
    """As int16, with the MoE layers alone, and -1 throughout a token's layer that has no ids."""
    count, topk = len(sizes.numbers), max(sizes.topks)
    if (
        ids.ndim not in (3, 4)
        or ids.shape[-2] not in (count, sizes.layers)
        or ids.shape[-1] != topk
    ):
        layers = f"{count} or {sizes.layers}" if count != sizes.layers else count
        raise ValueError(
            f"ids must be [batch, tokens, {layers}, {topk}] for this model's layers and top-k, or "
            "a "
            f"request's [tokens, {layers}, {topk}], got {list(ids.shape)}"
        )
    if ids.shape[-2] != count:
        ids = ids[..., list(sizes.numbers), :]
    if not ids.numel():
        return ids.to(torch.int16)
    least, most = int(ids.min()), int(ids.max())
    if least < -1 or most >= sizes.experts:
        raise ValueError(
            f"ids must be -1 or below this model's {sizes.experts} experts, got "
            f"{least if least < -1 else most}"
        )
    ids = ids.to(torch.int16, copy=True)
    for place, (number, own_topk) in enumerate(zip(sizes.numbers, sizes.topks, strict=True)):
        layer = ids[..., place, :own_topk]
        # With one expert a token, a layer may well use only the first.
        if not (layer if own_topk > 1 else ids).any():
            raise ValueError(
                f"ids must be the experts that were chosen, got all zeros in layer {number}: the "
                "engine's capture has failed"
            )
        # A token's experts differ. vLLM leaves zeros for one that it has not run.
        absent = (layer < 0).any(-1) | ((layer == 0).all(-1) & (own_topk > 1))
        if len(twice := layer[(layer.sort().values.diff() == 0).any(-1) & ~absent]):
            raise ValueError(
                f"ids must name a token's experts once each, got {twice[0].tolist()} in layer "
                f"{number}"
            )
        layer[absent] = -1
    return ids


class Replay:
    def __init__(self, ids: Any, sizes: Sizes) -> None:
        is_list = isinstance(ids, list | tuple) and not all(isinstance(each, int) for each in ids)
        self._parts = [
            _checked(_as_tensor(each, sizes), sizes) for each in (ids if is_list else [ids])
        ]
        if not self._parts or (is_list and any(each.ndim != 3 for each in self._parts)):
            shapes = [list(each.shape) for each in self._parts]
            raise ValueError(
                f"a list of ids must have [tokens, layers, topk] for each request, got {shapes}"
            )
        self._counts: dict[torch.device, Tensor] = {}

    def ids_for(self, batch: Batch) -> Tensor:
        """[batch, tokens, MoE layers, topk]. A sequence's ids may lack its last token."""
        first, end = self._parts[0], batch.start + batch.tokens
        laid = first.new_full((batch.size, batch.tokens, *first.shape[-2:]), -1)
        if first.ndim == 4:
            if len(first) != batch.size or first.shape[1] not in (end, end - 1):
                raise ValueError(
                    f"ids must be {[batch.size, end, *first.shape[2:]]} for this batch, or one "
                    f"token short, got {list(first.shape)}"
                )
            laid[:, : first.shape[1] - batch.start] = first[:, batch.start :]
            return (
                laid
                if batch.mask is None
                else laid.masked_fill(~batch.mask.to(laid.device)[..., None, None], -1)
            )
        sequences = batch.sequences(packed=len(self._parts) != batch.size)
        lengths, given = [len(each) for each in sequences], [len(each) for each in self._parts]
        if (
            batch.start
            or len(given) != len(lengths)
            or any(
                own not in (wanted, wanted - 1) for own, wanted in zip(given, lengths, strict=True)
            )
        ):
            raise ValueError(
                f"ids must be of this batch's sequences, of {lengths} tokens in "
                f"{[batch.size, batch.tokens]} with "
                f"none cached, or one token short, got {[list(each.shape) for each in self._parts]}"
            )
        for places, part in zip(sequences, self._parts, strict=True):
            laid.flatten(0, 1)[places[: len(part)]] = part.to(laid.device)
        return laid

    def merge(self, given: Tensor, own: Tensor) -> Tensor:
        """One layer's ids: those that are given, and for the other tokens the model's own."""
        has_ids = given[:, :1] >= 0
        agrees = (given[:, :, None] == own[:, None]).any(2) & has_ids
        counts = torch.stack([agrees.sum(), has_ids.sum() * given.shape[1]])
        self._counts[own.device] = self._counts.get(own.device, 0) + counts
        return torch.where(has_ids, given, own)

    @property
    def routes(self) -> int:
        """How many have been replayed."""
        return sum(int(each[1]) for each in self._counts.values())

    @property
    def agreement(self) -> float:
        """The share of those that the model would have chosen itself. NaN before any."""
        agreed = sum(int(each[0]) for each in self._counts.values())
        return agreed / self.routes if self.routes else float("nan")
