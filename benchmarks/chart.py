"""Draw docs/performance.svg from the tables in docs/performance.md: `python benchmarks/chart.py`."""

import re

import matplotlib.pyplot as plt
from tables import PAGE


def rows():
    """The jobs that are measured against another tool."""
    jobs = PAGE.read_text("utf-8").partition("\n## Further measurements")[0]
    for line in jobs.splitlines():
        if cells := re.match(r"\| (.+?) \| .+? \| (.+?): .+? \| ([\d.]+)x \| ([\d.]*)", line):
            work, peer, ratio, target = cells.groups()
            if not peer.startswith(("our ", "its reads")):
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
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
