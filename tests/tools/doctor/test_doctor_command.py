"""`autoprec doctor` from the command line: kinds of model, data files and output."""

import json
from pathlib import Path

import cases
import pytest
import transformers
from folders import command, saved

from autoprec import AutoPrecError, Plan
from autoprec.tools.doctor import diagnosis
from autoprec.tools.inspection.text import BUILT_IN, sample_texts
from autoprec.tools.reporting.findings import StorageFinding

SAMPLES = Path(__file__).parents[2] / "samples"
SMALL = {**cases.SIZES, "num_hidden_layers": 1, "max_position_embeddings": 24}
LONG, SHORT = "The river rose a metre overnight and closed the lower road.", "Road closed."


def doctor(capsys, *words):
    return command(capsys, "doctor", *words)


def shape(value, path=""):
    """The keys at every level. Plans have a version of their own."""
    inner = value.items() if isinstance(value, dict) and not path.endswith(".plan") else ()
    return {path}.union(*(shape(item, f"{path}.{key}") for key, item in inner))


def test_json_is_alone_on_stdout_and_the_files_are_written(tmp_path, capsys, monkeypatch):
    # Models and libraries do print.
    monkeypatch.setattr(diagnosis, "note", print)
    folder = saved(cases.mt5(), tmp_path / "model")
    (tmp_path / "rows.txt").write_text(LONG)
    files = ["--save-plans", tmp_path / "plans", "--html", tmp_path / "page.html"]
    status, out, _ = doctor(capsys, folder, "--json", "--data", tmp_path / "rows.txt", *files)
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["version"], result["verdicts"]["fp16"]) == (0, 3, "overflows")
    assert result["verdicts"]["bf16"] in ("ok", "inexact")
    fp16 = result["formats"]["fp16"]
    assert fp16["guilty_modules"] == ["encoder.block.0.layer.1.DenseReluDense.wo"]
    assert Plan.load(tmp_path / "plans/fp16.json").entries == Plan.from_dict(fp16["plan"]).entries
    assert Plan.load(tmp_path / "plans/bf16.json").dtype == "bf16"
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "fp16: overflows" in page
    assert "plain fp16 inference: unsafe, overflows" in page
    assert not result["fp16_inference"]["safe"]
    assert result["fp16_inference"]["guilty_modules"][0] == fp16["guilty_modules"][0]
    for version in ("v1", "v2"):
        assert shape(json.loads((SAMPLES / version / "doctor.json").read_text())) <= shape(result)
    assert shape(json.loads((SAMPLES / "v3/doctor.json").read_text())) == shape(result)


def test_it_tells_what_bf16_weights_would_keep_and_which_cards_fit(tmp_path, capsys):
    model = cases.causal(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    folder = saved(model, tmp_path / "model")
    low, high = (json.loads(doctor(capsys, folder, "--json", "--lr", rate)[1])["bf16_weights"] for rate in (1e-6, 1e-3))
    assert low["kept"] < 0.02 < 0.95 < high["kept"]
    large = sum(weight.numel() for name, weight in model.named_parameters() if "_proj" in name)
    assert low["bytes"] == high["bytes"] == high["stock_bytes"] + large + 2 * (model.num_parameters() - large)
    assert high["stock_bytes"] > 8 * model.num_parameters()
    assert StorageFinding(1e-5, 0.09, 30 * 2**30, 0).lines[::2] == [
        "Stock bf16 would keep about 9% of each update. Under autoprec, small ones add up.",
        "Fits a card of 16 GB: no, 24 GB: no, 40 GB: yes, 80 GB: yes.",
    ]
    with pytest.raises(SystemExit):
        doctor(capsys, folder, "--learning-rate", "1,5e-5")
    assert "is not a learning rate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "auto_class", "settings"),
    [
        ("llama", "AutoModelForCausalLM", {}),
        ("roberta", "AutoModelForMaskedLM", {}),
        ("bert", "AutoModelForSequenceClassification", {"num_labels": 3}),
        ("llama", "AutoModelForSequenceClassification", {"num_labels": 1, "pad_token_id": None}),
    ],
)
def test_each_kind_of_text_model_is_measured_with_its_own_head(kind, auto_class, settings, tmp_path, capsys):
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **settings})
    model = getattr(transformers, auto_class).from_config(config).bfloat16()
    status, out, _ = doctor(capsys, saved(model, tmp_path), "--save-plans", tmp_path)
    assert status == 0
    assert "fp16: ok" in out
    assert "plain fp16 inference: safe" in out
    assert Plan.load(tmp_path / "fp16.json").model.name == type(model).__name__


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.ViTConfig(), "cannot load the processor"),
        (transformers.PatchTSTConfig(architectures=["PatchTSTModel"]), "patchtst model, which autoprec cannot feed"),
        (transformers.LlamaConfig(quantization_config={"quant_method": "gptq"}), "is quantized"),
        (transformers.LlamaConfig(hidden_size=2**20, num_hidden_layers=1), "GB for its fp32 weights"),
        (transformers.BertConfig(), "has no mask token"),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused_before_its_weights_load(config, message, tmp_path, capsys):
    status, out, err = doctor(capsys, saved(config, tmp_path, mask_token=None), "--json")
    assert (status, out) == (1, "")
    assert message in err


def test_a_file_in_place_of_the_models_folder_is_named(capsys):
    assert "is a file. Give the folder" in doctor(capsys, __file__)[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "missing.csv"], "missing.csv does not exist"),
        (["--html", "."], "--html takes a file"),
        (["--save-plans", __file__], "--save-plans takes a folder"),
        ([], "neither a folder nor a Hub name"),
    ],
)
def test_mistakes_in_the_arguments_are_named(words, message, capsys):
    status, _, err = doctor(capsys, "./no/such/model", *words)
    assert status == 1
    assert message in err


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Summary": SHORT, "Text": LONG}, (LONG, SHORT)),
        ({"text": LONG, "label": 1}, (LONG, "")),
        ({"prompt": LONG, "chosen": SHORT, "rejected": "No."}, (LONG, SHORT)),
        ({"messages": [{"role": "user", "content": LONG}, {"role": "ai", "content": SHORT}]}, (LONG, SHORT)),
        ({"id": "a1", "article": LONG, "highlights": SHORT}, (LONG, SHORT)),
        ({"mood": "sad", "review": LONG}, (LONG, "")),
    ],
)
def test_columns_are_guessed(row, expected, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 200)
    assert sample_texts(str(tmp_path / "rows.jsonl")) == [expected] * len(BUILT_IN)


def test_a_table_with_its_own_column_names_is_read(tmp_path):
    (tmp_path / "rows.csv").write_text(f'Nr;"Bericht";Titel\r\n1;{LONG};{SHORT}\r\n', encoding="utf-16")
    assert sample_texts(str(tmp_path / "rows.csv")) == [(LONG, SHORT)]


@pytest.mark.parametrize(("content", "message"), [("x,y\n1,2\n", "no column"), ("", "no rows"), ("x,y\n", "no rows")])
def test_data_without_text_is_refused(content, message, tmp_path):
    (tmp_path / "rows.csv").write_text(content)
    with pytest.raises(AutoPrecError, match=message):
        sample_texts(str(tmp_path / "rows.csv"))


@pytest.mark.pretrained
@pytest.mark.slow
def test_flan_t5_small_overflows_in_its_feed_forward_layers(capsys):
    result = json.loads(doctor(capsys, "google/flan-t5-small", "--json")[1])
    fp16 = result["formats"]["fp16"]
    assert result["verdicts"]["fp16"] == "overflows"
    assert {name.rpartition(".")[2] for name in fp16["guilty_modules"]} == {"wo"}
    assert fp16["plan_within_tolerance"]
