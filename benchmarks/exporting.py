"""From a Llama's folder to a GGUF file that llama.cpp runs, as whole processes.

LLAMA_CPP_BIN names the folder of llama.cpp's programs, and LLAMA_CPP_SOURCE that of its convert_hf_to_gguf.py.
"""

import itertools
import json
import os
import string
import sys
from functools import partial
from pathlib import Path

import models
from harness import Command, Row, tensorsmith
from merging import write_adapter
from quantizing import SIZES
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE

import tensorsmith as ts

HEAD_SIZE = 128
CONVERT_AND_QUANTIZE = '"$0" "$1" "$2" --outtype bf16 --outfile "$4.bf16" && "$3" "$4.bf16" "$4" "$5" && rm "$4.bf16"'


def write_tokenizer(count, folder):
    """SentencePiece's kind, as Llama 2 and Gemma have it, with about two merges for each token."""
    letters = "▁" + string.ascii_lowercase
    words = ("".join(word) for length in itertools.count(1) for word in itertools.product(letters, repeat=length))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces = list(itertools.islice(words, count - len(tokens)))
    merges = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, min(3, len(piece)))]
    ids = {token: id for id, token in enumerate(tokens + pieces)}
    tokenizer = Tokenizer(BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_llama(size, tokens, path):
    layers, width, hidden = size
    shapes = models.language_model_shapes(*size)
    shapes |= {"model.embed_tokens.weight": (tokens, width), "model.norm.weight": (width,)}
    described = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": tokens}
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    config |= {"num_attention_heads": width // HEAD_SIZE, "tie_word_embeddings": True}
    ts.generate(f"{path}/", described, dtype="bfloat16", fill="normal:0,0.02")
    (path / "config.json").write_text(json.dumps(config))
    write_tokenizer(tokens, path)


def upstream(llama, mix, options):
    source, programs = os.environ.get("LLAMA_CPP_SOURCE"), os.environ.get("LLAMA_CPP_BIN")
    if not (source and programs):
        return {}
    converter, quantizer = Path(source, "convert_hf_to_gguf.py"), Path(programs, "llama-quantize")
    arguments = [sys.executable, converter, llama, quantizer, options["output"], mix]
    return {"converter + llama-quantize": Command(["/bin/sh", "-c", CONVERT_AND_QUANTIZE, *arguments], **options)}


def rows(folder):
    out = folder / "exported.gguf"
    for label, tokens, target in (("1 GB", 16000, 8), ("1 GB", 260_000, None), ("4.3 GB", 16000, None)):
        size = SIZES[label]
        llama = models.made(folder / f"llama-{size[1]}-{tokens}", partial(write_llama, size, tokens))
        options = {"output": out, "warm_bytes": sum(path.stat().st_size for path in llama.iterdir()) * 3 // 2}
        ours = partial(tensorsmith, "convert", llama, out, "--quantize", "q4_k_m", **options)
        work = f"A {label} Llama to Q4_K_M" if tokens == 16000 else f"A 2 GB Llama with {tokens:,} tokens to Q4_K_M"
        yield Row(work, ours(), upstream(llama, "Q4_K_M", options), target, is_long=target is None)
        if target:
            adapter = models.made(folder / f"lora-16-{llama.name}", partial(write_adapter, llama, 16))
            yield Row(f"{work}, with a rank-16 LoRA", ours("--lora", adapter), {})
