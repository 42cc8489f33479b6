"""Real models, from the Hub to llama.cpp in one command. These need a network, and so run only on request."""

import os

import pytest
from llama_cpp_programs import error, evaluated, run

import tensorsmith as ts

pytestmark = pytest.mark.skipif(not os.environ.get("TENSORSMITH_TEST_HUB"), reason="needs TENSORSMITH_TEST_HUB=1")
GREEDY = ("--n-predict", 16, "--temp", 0, "--threads", 1)


def exported(name, folder, **options):
    try:
        ts.inspect(f"hf://{name}")
    except ts.TensorsmithError as problem:
        pytest.skip(f"the Hub doesn't serve it: {problem}")
    ts.convert(f"hf://{name}", folder / "model.gguf", **options)
    return folder / "model.gguf"


def test_smollm2_answers_a_chat_prompt(tmp_path):
    model = exported("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, quantize="q4_k_m")
    chat = ("--jinja", "--single-turn", "--prompt", "What is the capital of France?")
    answer = run("llama-completion", "--model", model, *chat, *GREEDY)
    assert "Paris" in answer
    assert "[end of text]" in answer


def test_gpt2_continues_a_text(tmp_path):
    model = exported("openai-community/gpt2", tmp_path, quantize="q6_k")
    text = ("--no-conversation", "--prompt", "Monday, Tuesday, Wednesday,")
    assert "Thursday, Friday" in run("llama-completion", "--model", model, *text, *GREEDY)


def test_minilm_embeds_as_sentence_transformers_does(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, text = "sentence-transformers/all-MiniLM-L6-v2", "The Café serves 12 kinds of tea, doesn't it?"
    _, embedding = evaluated(exported(name, tmp_path, target="llama.cpp"), text, "--embedding")
    assert error(embedding, SentenceTransformer(name).encode(text)) < 3e-3
