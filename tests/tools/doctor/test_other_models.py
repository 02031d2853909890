"""The doctor on images, audio, adapters and quantized checkpoints, and the files that it reads for them."""

import io
import json
import sys

import cases
import numpy as np
import pyarrow
import pytest
import soundfile
import torch
import transformers as tf
from folders import command, letter_tokenizer, saved
from PIL import Image
from pyarrow import parquet

from autoprec import AutoPrecError
from autoprec.tools.doctor import diagnosis
from autoprec.tools.inspection import media
from autoprec.tools.inspection.sample import UserData
from autoprec.tools.inspection.text import BUILT_IN
from benchmarks.architectures import build

IMAGE_PROCESSOR = getattr(tf, "ViTImageProcessorPil", None) or tf.ViTImageProcessor
PIXELS = {"size": {"height": 16, "width": 16}}


@pytest.fixture(autouse=True)
def one_batch(monkeypatch):
    monkeypatch.setattr(diagnosis, "_BATCHES", 1)


def diagnosed(capsys, *words):
    status, out, err = command(capsys, "doctor", *words, "--json")
    assert status == 0, err
    return json.loads(out)


def with_processor(name, folder):
    model = build(name, "eager")
    processor = IMAGE_PROCESSOR(**PIXELS)
    if name == "wav2vec2":
        processor = tf.Wav2Vec2FeatureExtractor(sampling_rate=400)
    elif name == "whisper":
        processor = tf.WhisperFeatureExtractor(chunk_length=1, hop_length=500)
    saved(model, folder)
    if name == "llava":
        tokenizer = letter_tokenizer(extra_special_tokens={"image_token": "<image>"})
        processor = tf.LlavaProcessor(processor, tokenizer, 8, "default", num_additional_image_tokens=1)
        model.config.image_token_id = processor.image_token_id
        model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("name", "sample"),
    [("wav2vec2", "sound"), ("whisper", "sound"), ("llava", "images"), ("clip", "images")],
)
def test_a_model_is_fed_through_its_own_processor(name, sample, tmp_path, capsys):
    with_processor(name, tmp_path)
    result = diagnosed(capsys, tmp_path)
    assert result["sample"].endswith(f"built-in {sample}")
    assert 0 < result["formats"]["fp16"]["gradient_error"] < 0.05
    assert result["fp16_inference"]["safe"]


def test_an_overflow_in_a_vision_model_is_found_on_the_users_images(tmp_path, capsys):
    model = with_processor("vit", tmp_path / "model")
    name, layer = [found for found in model.named_modules() if isinstance(found[1], torch.nn.Linear)][5]
    layer.bias.data[0] = 6e4
    layer.weight.data[0] = 6e4
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "pictures").mkdir()
    for seed in range(2):
        media.image(None, seed).convert("L").save(tmp_path / f"pictures/{seed}.JPG")
    result = diagnosed(capsys, tmp_path / "model", "--data", tmp_path / "pictures")
    assert result["sample"] == f"2 rows of {tmp_path / 'pictures'}"
    assert result["formats"]["fp16"]["guilty_modules"][0] == result["fp16_inference"]["guilty_modules"][0] == name


def test_a_head_whose_labels_cannot_be_made_up_is_measured_on_its_outputs(tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.YolosConfig(**sizes, image_size=[16, 16], patch_size=8, num_detection_tokens=2)
    tf.YolosForObjectDetection(config).save_pretrained(tmp_path)
    IMAGE_PROCESSOR(**PIXELS).save_pretrained(tmp_path)
    assert 0 < diagnosed(capsys, tmp_path)["formats"]["fp16"]["gradient_error"] < 0.05


def test_a_vision_language_model_without_a_processor_is_measured_on_text(tmp_path, capsys):
    status, out, err = command(capsys, "doctor", saved(build("gemma3", "eager"), tmp_path))
    assert (status, "built-in text" in out, "on text alone" in err) == (0, True, True)


def test_the_verdicts_on_training_stand_if_inference_cannot_be_measured(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(diagnosis, "check_inference", lambda *_: 1 / 0)
    result = diagnosed(capsys, saved(cases.causal(num_hidden_layers=1), tmp_path))
    assert (result["verdicts"]["fp16"], result["fp16_inference"]) == ("ok", None)


def test_an_adapter_is_measured_on_its_base(tmp_path, capsys):
    base = saved(cases.causal(num_hidden_layers=1), tmp_path / "base")
    assert diagnosed(capsys, base)["fp16_inference"]["safe"]
    model = cases.lora(tf.AutoModelForCausalLM.from_pretrained(base), target_modules=["down_proj"])
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data *= 1e5
    model.save_pretrained(tmp_path / "adapter")
    result = diagnosed(capsys, tmp_path / "adapter")
    assert result["verdicts"]["fp16"] == result["fp16_inference"]["verdict"] == "overflows"
    assert all("down_proj" in name for name in result["formats"]["fp16"]["guilty_modules"])


@pytest.mark.parametrize(
    ("bits", "factor", "verdicts"),
    # An 8-bit layer returns its input's dtype, which beside fp32 norms is fp32.
    [(4, 1, ("ok", "ok")), (4, 1e5, ("overflows", "overflows")), (8, 1e5, ("ok", "overflows"))],
)
def test_a_quantized_checkpoint_is_measured_under_a_new_adapter(bits, factor, verdicts, tmp_path, capsys):
    model = cases.causal(num_hidden_layers=1, hidden_size=64)
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data *= factor
    result = diagnosed(capsys, saved(cases.quantized(model, tmp_path / "whole", bits), tmp_path / "packed"))
    assert (result["verdicts"]["fp16"], result["fp16_inference"]["verdict"]) == verdicts
    assert result["formats"]["fp16"]["plan_within_tolerance"]


def tone(path, rate=8000, seconds=1, **options):
    wave = np.sin(2 * np.pi * 100 * np.arange(int(rate * seconds)) / rate) / 2
    soundfile.write(path, np.stack([wave, wave], axis=1), rate, **options)


def rows(source, kind, reads_text=True):
    return UserData(str(source), 6).rows(kind, reads_text, BUILT_IN)


def test_a_recording_is_mixed_down_resampled_and_cut(tmp_path):
    tone(tmp_path / "long.flac", rate=4410, seconds=12)
    (tmp_path / "long.txt").write_text("a low hum\n", encoding="utf-16")
    [row] = rows(tmp_path, media.AUDIO)
    samples = media.sound(row.media, 0, 1000)
    assert (row.text, samples.shape) == ("a low hum", (10_000,))
    assert np.abs(np.fft.rfft(samples)).argmax() == 100 * 10


def test_a_table_names_its_files_or_holds_them(tmp_path):
    Image.new("RGBA", (5, 3)).save(tmp_path / "a b.png")
    (tmp_path / "metadata.csv").write_text("id,file_name,caption\n7,a b.png,An empty picture.\n")
    for source in (tmp_path, tmp_path / "metadata.csv"):
        [row] = rows(source, media.IMAGE)
        assert (row.text, media.image(row.media, 0).size) == ("An empty picture.", (5, 3))
    tone(wave := io.BytesIO(), format="WAV")
    table = pyarrow.Table.from_pylist([{"audio": {"bytes": wave.getvalue(), "path": None}, "sentence": "A hum."}])
    parquet.write_table(table, tmp_path / "rows.parquet")
    [row] = rows(tmp_path / "rows.parquet", media.AUDIO)
    assert (row.text, len(media.sound(row.media, 0, 8000))) == ("A hum.", 8000)


def test_files_that_do_not_suit_are_named(tmp_path, monkeypatch):
    (tmp_path / "broken.png").write_text("not a picture")
    (tmp_path / "rows.txt").write_text("Only text.")
    tone(tmp_path / "hum.wav")
    for mistake, message in [
        (lambda: media.image(rows(tmp_path / "broken.png", media.IMAGE)[0].media, 0), "cannot read the image .*broken"),
        (lambda: rows(tmp_path / "rows.txt", media.IMAGE, reads_text=False), "holds no images"),
        (lambda: rows(tmp_path / "hum.wav", media.IMAGE), "holds no images"),
        (lambda: rows(tmp_path / "hum.wav", None), "this model reads text"),
        (lambda: rows(tmp_path / "gone.wav", media.AUDIO), "does not exist"),
    ]:
        with pytest.raises(AutoPrecError, match=message):
            mistake()
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(AutoPrecError, match="pip install soundfile"):
        media.sound(rows(tmp_path / "hum.wav", media.AUDIO)[0].media, 0, 8000)
