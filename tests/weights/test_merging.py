"""PEFT's merges, on a model whose weights are in 16 bits."""

import copy
import pickle
from types import SimpleNamespace

import cases
import peft
import pytest
import torch
import transformers as tf
from support import trained
from torch import nn

import autoprec
from autoprec import AutoPrec, AutoPrecAccelerator
from autoprec.precision.regions import regions
from autoprec.weights import merging

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = {
    "linear": lambda: nn.Linear(256, 256),
    "transposed": lambda: tf.Conv1D(256, 256),
    "embedding": lambda: nn.Embedding(256, 256),
    "convolution": lambda: nn.Conv2d(96, 96, 3).to(memory_format=torch.channels_last),
    "attention": lambda: nn.MultiheadAttention(128, 2),
}


def adapted(kind="linear", dtype=torch.bfloat16, names=("default",), layers=None, **settings):
    """Each adapter changes a weight by about a tenth of its step, as a short fine-tune does."""
    torch.manual_seed(0)
    model = nn.Sequential(*(layers or [LAYERS[kind]()]))
    for weight in model.parameters():
        weight.data.normal_()
    settings = {"r": 4, "lora_alpha": 4, "target_modules": [str(index) for index in range(len(model))], **settings}
    model = peft.get_peft_model(model.to(dtype), peft.LoraConfig(**settings), names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(**settings))
    model.base_model.set_adapter(list(names))
    for name, weight in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            weight.data.normal_(std=0.5 if "_A" in name else 0.05 * torch.finfo(dtype).eps)
    return model


def installed(model):
    merging.install(model)
    return model


def flat(model):
    weights = sorted((name.replace("base_layer.", ""), one) for name, one in model.state_dict().items())
    return torch.cat([one.float().flatten() for name, one in weights if "lora_" not in name])


def kept(model, **options):
    """The share of the change of a merge in fp32 that merging a copy of `model` makes."""
    exact = copy.deepcopy(model).float()
    merging.remove(exact)
    before = flat(copy.deepcopy(model).unload())
    wanted = flat(exact.merge_and_unload(**options)) - before
    return float((flat(copy.deepcopy(model).merge_and_unload(**options)) - before).dot(wanted) / wanted.dot(wanted))


def is_unbiased(model):
    return kept(model) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("safe", [False, True])
def test_a_merge_keeps_an_adapter_that_stock_mostly_loses(dtype, safe, device):
    model = adapted(dtype=dtype).to(device)
    assert kept(model, safe_merge=safe) < 0.5
    assert kept(installed(model), safe_merge=safe) == pytest.approx(1, abs=0.05)
    assert {weight.dtype for weight in model.merge_and_unload().parameters()} == {dtype}


VARIANTS = [
    *({"kind": kind} for kind in list(LAYERS)[1:]),
    {"use_dora": True},
    {"use_rslora": True, "lora_alpha": 2},
    {"lora_bias": True},
    {"names": ("one", "two")},
    {"names": ("one", "two"), "use_dora": True},
    {"target_modules": [], "target_parameters": ["0.weight"]},
]


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_every_kind_of_layer_and_adapter_is_kept_and_can_be_unmerged(settings):
    model = adapted(**settings)
    before = flat(model)
    assert kept(model) < 0.75
    assert is_unbiased(installed(model))
    for name in settings.get("names", ["default"]):
        model.merge_adapter([name])
    assert not torch.equal(flat(model), before)
    model.unmerge_adapter()
    assert torch.equal(flat(model), before)


def test_a_merge_repeats_itself_and_draws_nothing_from_the_global_generator(device):
    first, second = (installed(adapted()).to(device) for _ in range(2))
    torch.manual_seed(1)
    wanted = torch.rand(4, device=device)
    with torch.autocast(device, torch.bfloat16):
        first = first.merge_and_unload()
    torch.manual_seed(1)
    assert torch.equal(flat(first), flat(second.merge_and_unload()))
    assert torch.equal(torch.rand(4, device=device), wanted)


def test_weights_and_parts_of_one_do_not_share_their_noise(monkeypatch):
    monkeypatch.setattr(merging, "_CHUNK", 4096)
    weights = torch.ones(2, 2, 4096, dtype=torch.bfloat16)
    weights[1] = 1.5
    exact = weights.float() + 2**-8
    for weight, values in zip(weights, exact, strict=True):
        merging.round_into(weight, values)
    correlations = (weights.float() - exact).view(4, -1).corrcoef() - torch.eye(4)
    assert correlations.abs().max() < 0.06


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_picks_a_neighbour_and_is_right_on_average_at_the_edges(dtype, device):
    limits = torch.finfo(dtype)
    values = [1 - limits.eps / 8, -1 - limits.eps / 4, -limits.tiny * limits.eps / 4, limits.max, torch.inf, torch.nan]
    exact = torch.tensor(values, device=device).repeat(20_000, 1)
    weight = torch.zeros_like(exact, dtype=dtype)
    merging.round_into(weight, exact)
    assert [len(column.float().unique()) for column in weight.T[:5]] == [2, 2, 2, 1, 1]
    assert weight[:, 5].isnan().all()
    wanted = exact[0, :4].double()
    assert ((weight[:, :4].double().mean(0) - wanted).abs() <= 0.1 * (wanted.to(dtype).double() - wanted).abs()).all()


def test_weights_that_the_adapter_does_not_change_keep_their_bits():
    model = installed(adapted())
    layer = model.base_model.model[0]
    layer.lora_B["default"].weight.data[:128] = 0
    layer.weight.data[0] = -0.0
    before = layer.weight.detach().clone()
    assert torch.equal(model.merge_and_unload()[0].weight[:128].view(torch.int16), before[:128].view(torch.int16))


@pytest.mark.parametrize("value", [torch.nan, 1e6])
def test_a_safe_merge_still_refuses_what_fp16_cannot_hold(value):
    model = installed(adapted(dtype=torch.float16))
    layer, before = model.base_model.model[0], flat(model)
    layer.lora_B["default"].weight.data[0] = value
    with pytest.raises(ValueError, match="merged weights"):
        model.merge_and_unload(safe_merge=True)
    assert (layer.weight.dtype, layer.merged) == (torch.float16, False)
    assert torch.equal(flat(model), before)


def test_tied_weights_stay_tied_and_get_both_adapters():
    layers = [nn.Linear(256, 256), nn.Linear(256, 256)]
    layers[1].weight = layers[0].weight
    model = installed(adapted(layers=layers))
    before = flat(model)
    assert is_unbiased(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(flat(model), before)
    result = model.merge_and_unload()
    assert result[0].weight is result[1].weight


def merge_in_each_step(model):
    for _ in range(10):
        model.base_model.model[0].lora_B["default"].weight.data.normal_(std=0.01)
        model.merge_adapter()
        model.unmerge_adapter()
    return flat(model)


def test_merging_and_unmerging_in_each_step_leaves_the_frozen_weights_unchanged(device, said):
    before = flat(adapted().to(device))
    assert not torch.equal(merge_in_each_step(adapted().to(device)), before)
    model = installed(adapted().to(device))
    assert torch.equal(merge_in_each_step(model), before)
    model.merge_adapter()
    with model.disable_adapter():
        model(torch.ones(1, 256, dtype=torch.bfloat16, device=device))
    assert torch.equal(flat(model), before)
    assert "unmerge" not in vars(model.base_model.model[0])
    assert said() == ""


def test_without_room_for_a_copy_there_is_one_warning_and_stocks_merge(monkeypatch, said):
    monkeypatch.setattr(merging.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert torch.equal(merge_in_each_step(installed(adapted())), merge_in_each_step(adapted()))
    assert said().count("no host memory") == 1
    assert is_unbiased(installed(adapted()))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_merge_into_quantized_weights_warns_once_and_names_the_command(bits, tmp_path, said):
    model = installed(cases.lora(cases.quantized(cases.causal(hidden_size=64, num_hidden_layers=1), tmp_path, bits)))
    for _ in range(2):
        model.merge_adapter()
        model.unmerge_adapter()
    assert said().count("autoprec merge") == 1
    installed(cases.lora(model.unload())).merge_and_unload()
    assert said().count("autoprec merge") == 2


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_merges_and_unmerges_its_own_weights(copier):
    model = installed(adapted())
    before = flat(model)
    assert is_unbiased(copier(model))
    model.merge_adapter()
    after, other = flat(model), copier(model)
    other.unmerge_adapter()
    assert torch.equal(flat(other), before)
    assert torch.equal(flat(model), after)
    assert b"autoprec.weights" not in pickle.dumps(model)
    assert b"autoprec" not in pickle.dumps(model.merge_and_unload())


def step(model, backward=torch.Tensor.backward, optimizer=None):
    optimizer = optimizer or torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(4, 256)).float().square().mean()
    backward(loss)
    optimizer.step()


def test_it_holds_under_a_plain_loop_until_remove():
    model = adapted()
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), lr=0), {"dtype": "bf16"})
    assert is_unbiased(model)
    engine.remove()
    assert kept(model) < 0.5
    assert b"autoprec" not in pickle.dumps(model)


def test_it_holds_under_accelerate():
    accelerator, model = AutoPrecAccelerator(mixed_precision="bf16", cpu=True), adapted()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    step(model, accelerator.backward, optimizer)
    assert is_unbiased(accelerator.unwrap_model(model))


def small_language_model():
    model = cases.lora(cases.causal(num_hidden_layers=1, hidden_size=128).bfloat16())
    for name, weight in model.named_parameters():
        weight.data *= 0.01 if "lora_B" in name else 1
    return model


@pytest.mark.parametrize("kind", [autoprec.AutoPrecTrainer, tf.Trainer])
def test_it_holds_after_a_trainer_has_finished(kind, tmp_path):
    model = small_language_model()
    if kind is tf.Trainer:
        autoprec.enable()
    try:
        trained(model, cases.rows([cases.batch()]), tmp_path, kind, fp16=False, bf16=True, learning_rate=0)
        assert is_unbiased(model)
    finally:
        autoprec.disable()
    assert is_unbiased(model) == (kind is not tf.Trainer)


def test_under_enable_it_holds_for_every_model_until_disable():
    trained_model, loaded_model, earlier = adapted(), adapted(), installed(adapted())
    autoprec.enable()
    try:
        step(trained_model)
        for model in (trained_model, loaded_model, earlier):
            assert is_unbiased(model)
            before = flat(model)
            assert torch.equal(merge_in_each_step(model), before)
    finally:
        autoprec.disable()
    assert b"autoprec" not in pickle.dumps(trained_model)
    assert kept(adapted()) < 0.5


def test_it_holds_after_lightning_has_taken_the_plan_off(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch).float().square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    module, plugin = Module(), autoprec.AutoPrecPrecision("bf16-mixed")
    module.model = adapted()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(plugins=[plugin], accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(4, 256), batch_size=4))
    assert is_unbiased(module.model)
    plugin.autoprec.remove()
    assert kept(module.model) < 0.5


def test_the_merged_model_runs_under_the_plan_and_its_fusions():
    model, batch = cases.lora(cases.gemma3().half()), cases.batch()
    exact, stock = copy.deepcopy(model).float().eval()(**batch).logits, copy.deepcopy(model).merge_and_unload().eval()
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), lr=0), {"dtype": "fp16", "warmup_steps": 1})
    for _ in range(2):
        engine.backward(lambda: model(**batch).loss)
        engine.step()
    assert "lora" in regions.fused_in(model)
    result = model.merge_and_unload().eval()
    assert "lora" not in regions.fused_in(result)
    assert regions.fused_in(result)
    assert (result(**batch).logits - exact).norm() < 0.01 * exact.norm()
    assert not (stock(**batch).logits - exact).norm() < 0.01 * exact.norm()
