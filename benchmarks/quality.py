"""What each --quantize scheme costs a language model, as a Markdown table.

    python benchmarks/quality.py [MODEL]

MODEL is a folder, or a name on the Hugging Face Hub. This needs transformers and compressed-tensors, and no GPU.
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorsmith as ts

SCHEMES = ("w8a16", "w8a8", "fp8", "fp8_block", "nvfp4", "w4a16", "mxfp4")
TEXT = "e1bbe71:README.md"  # as git names it. That of one commit, so that runs can be compared
TOKENS = 1024
BLOCK = 128


def log_probabilities(folder, tokens):
    """Of each next token, with the model in its own dtype, as it would be served."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if any(report.values()):
        raise SystemExit(f"{folder} didn't load cleanly: {report}")
    with torch.no_grad():
        return model(tokens).logits[0].float().log_softmax(-1)


def mean_divergence(original, other):
    return (original.exp() * (original - other)).sum(-1).mean().item()


def too_narrow_for_blocks(folder):
    return [name for name, tensor in ts.open(folder).items() if tensor.ndim == 2 and tensor.shape[1] % BLOCK]


def megabytes(folder):
    return f"{sum(path.stat().st_size for path in folder.glob('*.safetensors')) / 1e6:.0f} MB"


def row(scheme, source, tokens, original):
    kept = too_narrow_for_blocks(source) if scheme == "fp8_block" else []
    with tempfile.TemporaryDirectory() as folder:
        errors = ts.convert(source, f"{folder}/", quantize=scheme, keep_dtype=kept).relative_errors
        size = megabytes(Path(folder))
        divergence = mean_divergence(original, log_probabilities(folder, tokens))
    note = f" (only {len(errors)} layers fit; `--keep-dtype` for the rest)" if kept else ""
    return f"| `{scheme}`{note} | {size} | {statistics.median(errors.values()):.2%} | {divergence:.4f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = Path(name := parser.parse_args().model)
    if not source.is_dir():
        source = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model*.safetensors"]))
    tokenizer = AutoTokenizer.from_pretrained(source)
    text = subprocess.check_output(["git", "show", TEXT], cwd=Path(__file__).parent, text=True)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    original = log_probabilities(source, tokens)
    print(f"{name}, over the first {tokens.numel():,} tokens of {TEXT}\n")
    print("| Scheme | Weights | Median relative error | Mean KL divergence (nats) |\n|---|--:|--:|--:|")
    print(f"| original | {megabytes(source)} | | |")
    for scheme in SCHEMES:
        print(row(scheme, source, tokens, original), flush=True)


if __name__ == "__main__":
    main()
