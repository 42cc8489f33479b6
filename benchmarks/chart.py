"""Draw docs/performance.svg from the table in docs/performance.md: `python benchmarks/chart.py`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def rows():
    """Those against another tool, without the many casts whose target is only to keep up."""
    for line in (DOCS / "performance.md").read_text("utf-8").splitlines():
        if cells := re.match(r"\| (.+?) \| .+? \| (.+?): .+? \| ([\d.]+)x \| ([\d.]*)", line):
            work, peer, ratio, target = cells.groups()
            is_plain_cast = re.fullmatch(r"b?float\w+ to \w+", work) and target == "1"
            if not is_plain_cast and not re.match("our |with no|from |one worker|its reads|decompressing", peer):
                yield f"{work} ({peer})".replace("`", ""), float(ratio), float(target or "nan")


def main():
    labels, ratios, targets = zip(*rows(), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(10, 0.26 * len(labels) + 0.8), layout="constrained")
    colours = [
        "#c2452d" if ratio < 1 else "#e0a030" if ratio < target else "#3a7ca5"
        for ratio, target in zip(ratios, targets, strict=True)
    ]
    bars = axes.barh(range(len(labels)), [ratio - 1 for ratio in ratios], left=1, color=colours, tick_label=labels)
    for bar, ratio, target in zip(bars, ratios, targets, strict=True):
        axes.text(max(ratio, target, 1) * 1.08, bar.get_center()[1], f"{ratio:g}x", va="center")
    axes.plot(targets, range(len(labels)), "|", color="black", markersize=11, label="target")
    axes.set(xscale="log", xlabel="The peer's time over ours", ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlim(min(*ratios, 1) / 1.3, max(ratios) * 1.8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
