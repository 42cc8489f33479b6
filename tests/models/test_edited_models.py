"""`like=` and `--config` write an edited model as a folder that transformers loads."""

import pytest
import torch
from library_models import causal_model, config_of, convert, load_causal_model, logits, save, save_causal_model

import tensorsmith as ts

pytestmark = pytest.mark.consumer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_causal_model(tmp_path_factory.mktemp("base"))


def test_like_a_path_an_open_model_or_a_closed_one(base, tmp_path):
    edited = causal_model()
    edited.lm_head.weight.data *= 2
    with ts.open(base) as closed:
        pass
    with ts.open(base) as opened:
        for name, like in {"path": base, "text": str(base), "open": opened, "closed": closed}.items():
            result = save(edited.state_dict(), tmp_path / name, like=like, config={"use_cache": False})
            assert (result.warnings, "tokenizer.json" in result.copied) == ((), True)
            loaded = load_causal_model(tmp_path / name)
            assert torch.equal(logits(loaded), logits(edited))
            assert not loaded.config.use_cache
        assert opened["model.norm.weight"].tolist() == [1] * 32


def test_like_a_lone_file_gives_no_config(base, tmp_path):
    (warning,) = save(causal_model().state_dict(), tmp_path, like=base / "model.safetensors").warnings
    assert "no config" in warning


def test_a_resized_vocabulary(base, tmp_path):
    edited = causal_model()
    edited.resize_token_embeddings(28, mean_resizing=False)
    for number, config in enumerate([None, {"vocab_size": 30}]):
        (warning,) = save(edited.state_dict(), tmp_path / str(number), like=base, config=config).warnings
        assert "--config vocab_size=28" in warning
    assert save(edited.state_dict(), tmp_path / "out", like=base, config={"vocab_size": 28}).warnings == ()
    assert torch.equal(logits(load_causal_model(tmp_path / "out")), logits(edited))


def test_dropped_layers(base, tmp_path):
    edited = causal_model()
    del edited.model.layers[2:]
    (warning,) = save(edited.state_dict(), tmp_path / "stale", like=base).warnings
    assert "--config num_hidden_layers=2" in warning
    assert save(edited.state_dict(), tmp_path / "out", like=base, config={"num_hidden_layers": 2}).warnings == ()
    assert torch.equal(logits(load_causal_model(tmp_path / "out")), logits(edited))


def test_a_whole_config_needs_no_like(base, tmp_path):
    assert save(causal_model().state_dict(), tmp_path / "a", config=config_of(base)).warnings == ()
    assert torch.equal(logits(load_causal_model(tmp_path / "a")), logits(causal_model()))
    assert "no model_type" in save({"w": [1.0]}, tmp_path / "b", config={"use_cache": False}).warnings[0]


def test_config_on_the_command_line(base, cli, tmp_path):
    settings = ["rope_parameters.rope_theta=5e5", "use_cache=False", "hidden_act=gelu", "eos_token_id=[2,3]"]
    outcome = cli("convert", base, "out/", "--dtype", "bf16", *(f"--config={each}" for each in settings))
    assert (outcome.status, outcome.err) == (0, "")
    model = load_causal_model(tmp_path / "out")
    assert (model.dtype, model.config.rope_parameters["rope_theta"]) == (torch.bfloat16, 5e5)
    assert (model.config.use_cache, model.config.hidden_act, model.config.eos_token_id) == (False, "gelu", [2, 3])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"hidden_size": "wide"}, "can't be set to the text"),
        ({"hidden_size.x": 1}, "has no keys"),
        ({"transformers_weights": "mine.safetensors"}, "usual name"),
    ],
)
def test_a_key_that_cant_be_set(base, tmp_path, config, cause):
    with pytest.raises(ts.TensorsmithError, match=cause):
        convert(base, tmp_path / "out", config=config)
    assert not (tmp_path / "out").exists()
