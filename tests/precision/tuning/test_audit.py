"""Gradients that never reach the optimizer."""

import cases
import pytest
import torch
from peft import PeftModel, prepare_model_for_kbit_training
from support import engine_for, fp32_gradients, loss_of, same_weights, stock_gradients, trained, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoprec import AutoPrec, AutoPrecError
from benchmarks.instruments import gradient_error, gradients
from benchmarks.stock import StockTrainer

BATCH = cases.batch()
DATA = cases.rows([cases.batch(seed) for seed in range(2)])


def stock_records_no_inf_check(model, folder, **settings):
    with pytest.raises(AssertionError, match="No inf checks"):
        trained(model, DATA, folder, StockTrainer, optim="adamw_torch", gradient_checkpointing=True, **settings)


def moved(model, before):
    return {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}


def trainable(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def test_an_adapter_loaded_for_inference(tmp_path):
    cases.lora(cases.causal()).save_pretrained(tmp_path)
    stock_records_no_inf_check(PeftModel.from_pretrained(cases.causal(), tmp_path), tmp_path)
    model = PeftModel.from_pretrained(cases.causal(), tmp_path)
    with pytest.raises(AutoPrecError, match=r"(?s)all 28 tensors of adapter 'default'.*is_trainable=True"):
        trained(model, DATA, tmp_path)
    assert not trainable(model)


def test_kbit_preparation_after_the_adapter(tmp_path):
    stock_records_no_inf_check(prepare_model_for_kbit_training(cases.lora(cases.causal())), tmp_path)
    with pytest.raises(AutoPrecError, match="prepare_model_for_kbit_training freezes them when it runs after"):
        trained(prepare_model_for_kbit_training(cases.lora(cases.causal())), DATA, tmp_path)


def test_an_optimizer_built_before_the_adapter_is_rebound(tmp_path, said):
    def early():
        base = cases.causal()
        optimizer = torch.optim.AdamW(base.parameters(), 1e-3)
        return cases.lora(base), {"optimizers": (optimizer, None)}

    model, extra = early()
    stock_records_no_inf_check(model, tmp_path, extra=extra)
    model, extra = early()
    before = weights(model)
    trained(model, DATA, tmp_path, extra=extra)
    assert moved(model, before) == trainable(model)
    assert "rebound" in said()


@pytest.mark.parametrize("rates", [(0.1, 0.1), (0.1, 0.2)])
def test_an_optimizer_of_a_replaced_head_alone_is_rebound_unless_its_learning_rate_is_unclear(rates, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device)
    model[0].requires_grad_(False)
    groups = [{"params": [model[1].weight]}, {"params": [model[1].bias]}]
    optimizer = torch.optim.SGD([{**group, "lr": rate} for group, rate in zip(groups, rates, strict=True)])
    model[1] = nn.Linear(4, 3, device=device)
    assert all(weight is not model[1].weight for weight in optimizer.param_groups[0]["params"])
    engine, before = AutoPrec(model, optimizer, {"dtype": "fp16"}), weights(model)

    def step():
        engine.backward(lambda: model(torch.ones(2, 4, device=device)).square().mean())
        engine.step()

    if rates[0] != rates[1]:
        with pytest.raises(AutoPrecError, match=r"missing from the optimizer.*1\.weight, 1\.bias"):
            step()
    else:
        step()
        assert moved(model, before) == trainable(model)
        assert any(weight is model[1].bias for weight in optimizer.param_groups[1]["params"])


def test_parameters_left_out_of_the_optimizer_are_named_and_left_alone(said):
    model = cases.causal()
    engine, before = (
        AutoPrec(model, torch.optim.SGD(model.lm_head.parameters(), 0.1), {"dtype": "fp16"}),
        weights(model),
    )
    engine.backward(lambda: loss_of(model, BATCH))
    engine.step()
    assert moved(model, before) == {"lm_head.weight"}
    assert "in no optimizer, and do not change: model.embed_tokens.weight" in said()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("warmup_steps", [0, 3])
@pytest.mark.parametrize("head", [["lm_head"], None])
def test_reentrant_checkpointing_over_frozen_inputs_is_repaired_if_nothing_would_train(
    head, warmup_steps, device, said
):
    model = cases.lora(cases.causal(), modules_to_save=head).to(device).train()
    exact = fp32_gradients(model, [BATCH])
    model._set_gradient_checkpointing(True, lambda function, *args: checkpoint(function, *args, use_reentrant=True))
    stock = stock_gradients(model, BATCH) if head else None
    engine_for(model, warmup_steps=warmup_steps).backward(lambda: loss_of(model, BATCH))
    assert gradients(model).keys() == (stock or exact).keys()
    assert gradient_error(gradients(model), {name: exact[name] for name in stock or exact}) < 0.01
    assert ("the adapters do not train" if head else "Repaired") in said()


def test_adapters_off_the_loss_path(tmp_path):
    def model():
        return cases.lora(cases.gemma3(multimodal=True), target_modules=r".*vision_tower.*q_proj")

    stock_records_no_inf_check(model(), tmp_path)
    for checkpointing in (False, True):
        with pytest.raises(AutoPrecError, match=r"cut off from the loss.*vision_tower.*off the loss path"):
            trained(model(), DATA, tmp_path, gradient_checkpointing=checkpointing)


def test_idle_adapters_get_one_note(tmp_path, said):
    model = cases.lora(cases.gemma3(multimodal=True), target_modules=["q_proj"])
    before = weights(model)
    trained(model, DATA, tmp_path)
    assert moved(model, before) == {name for name in trainable(model) if "vision" not in name}
    assert said().count("are idle") == 1


def test_a_second_optimizer_may_be_idle(device):
    model = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)]).to(device)
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model]
    inputs, stock = torch.ones(2, 4, device=device), torch.amp.GradScaler(device)
    stock.scale(model[0](inputs).sum()).backward()
    with pytest.raises(AssertionError, match="No inf checks"):
        stock.step(optimizers[1])
    model.zero_grad()
    engine = AutoPrec(model, optimizers, {"dtype": "fp16"})
    for index, layer in enumerate(model):
        before = weights(model)
        engine.backward(lambda layer=layer: layer(inputs).sum())
        assert engine.step()
        assert moved(model, before) == {f"{index}.weight", f"{index}.bias"}


def test_a_later_batch_that_reaches_nothing_is_a_skipped_step():
    model = nn.Linear(4, 1)
    engine = engine_for(model, lr=0.1, warmup_steps=1)
    engine.backward(lambda: model(torch.ones(4)).sum())
    engine.step()
    before = weights(model)
    engine.backward(lambda: model(torch.ones(4)).sum().detach())
    assert not engine.step()
    assert same_weights(before, weights(model))
