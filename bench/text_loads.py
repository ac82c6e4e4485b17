"""Writes the load that each text puts on a pretrained model's experts, for planners.py.

    python bench/text_loads.py prose.txt code.txt    # Writes prose.npy and code.npy.

It needs torch and transformers, and downloads granite-3.1-1b-a400m-instruct, 2.7 GB.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

MODEL, CONTEXT = "ibm-granite/granite-3.1-1b-a400m-instruct", 512


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=4096, help="of each")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    experts, topk = model.config.num_local_experts, model.config.num_experts_per_tok
    load = np.zeros((len(model.layers), experts), np.int64)
    for layer, row in zip(model.layers, load, strict=True):

        def count(router: torch.nn.Module, inputs: tuple[torch.Tensor], row: Any = row) -> None:
            (weight,) = router.parameters()
            ids = (inputs[0] @ weight.T).topk(topk).indices
            row += np.bincount(ids.flatten(), minlength=experts)

        layer.block_sparse_moe.router.register_forward_pre_hook(count)

    for path in options.texts:
        load[:] = 0
        tokens = tokenizer(path.read_text("utf-8-sig"), return_tensors="pt").input_ids
        with torch.inference_mode():
            for part in tokens[:, : options.tokens].split(CONTEXT, 1):
                model(part)
        np.save(path.with_suffix(".npy"), load)
        print(f"{path}: {load[0].sum() // topk} tokens")


if __name__ == "__main__":
    main()
