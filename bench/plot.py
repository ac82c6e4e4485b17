"""Draws docs/speed.svg: python plot.py PEERS.json OUT.svg, from the JSON of peers.py."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

OPERATORS = ("grouped_topk", "topk_softmax", "align_block_size", "route")


def main() -> None:
    source, target = sys.argv[1:]
    results = json.loads(Path(source).read_text())
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(OPERATORS), figsize=(11, 3.4), sharey=True, layout="constrained"
    )
    labels = [label for label in results["tables"]["grouped_topk"] if "torch" not in label.lower()]
    for axis, name in zip(axes, OPERATORS, strict=True):
        for number, label in enumerate(labels):
            if times := results["tables"][name].get(label):
                axis.loglog(
                    [*map(int, times)],
                    [*times.values()],
                    f"C{number}",
                    marker="osD^"[number],
                    markersize=4,
                    linewidth=1.2 if number else 2.5,
                    label=label,
                )
        axis.set(title=name, xlabel="tokens")
        axis.set_xticks([1, 16, 128, 1024, 16384], ["1", "16", "128", "1024", "16384"])
        axis.set_yticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
        axis.minorticks_off()
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("microseconds a call")
    axes[0].legend(title=results["gpu"], fontsize="small", title_fontsize="small")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main()
