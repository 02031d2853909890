"""The plan goes wherever the weights are saved."""

import copy
import gc
import json
import pickle
import types
import weakref
from pathlib import Path

import cases
import huggingface_hub
import pytest
import torch
import transformers as tf
from loops import loop
from older_libraries import is_before
from peft import AutoPeftModel, LoraConfig, PeftModel
from support import engine_for, loss_of, trained

from autoprec import AutoPrec, AutoPrecAccelerator, Plan
from autoprec.core.plan.plan import PLAN_FILE
from autoprec.core.ranks import Ranks
from autoprec.persistence.checkpoints import Checkpoints

BATCH = cases.batch()


def stepped(model, **config):
    engine = engine_for(model, **config)
    engine.backward(lambda: loss_of(model, BATCH))
    assert engine.step()
    assert engine.plan.entries
    return engine


def pinned(model):
    """A plan with entries, at no cost."""
    return AutoPrec(model, config={"dtype": "fp16", "overrides": {"*.wo": "fp32"}})


def in_a_loop(*models, **settings):
    accelerator = AutoPrecAccelerator(mixed_precision="fp16", cpu=True, **settings)
    *models, optimizer = accelerator.prepare(*models, torch.optim.SGD(models[0].parameters(), 0.0))

    def loss(model, batch):
        return sum(loss_of(one, batch) for one in models)

    loop(accelerator, models[0], optimizer, [BATCH], loss)
    return accelerator, *models


@pytest.fixture
def uploads(monkeypatch):
    """Stands in for the Hub, and keeps the files of each commit."""
    files = {}

    def create_commit(repo_id, operations, **ignored):
        files.update({one.path_in_repo: Path(one.path_or_fileobj).read_bytes() for one in operations})

    def no_card(*args, **kwargs):
        raise huggingface_hub.errors.EntryNotFoundError("no card")

    api = types.SimpleNamespace(create_commit=create_commit)
    api.create_repo = lambda repo_id, **ignored: types.SimpleNamespace(repo_id=repo_id)
    for name, value in vars(api).items() if is_before("transformers", "5") else [("_hf_api", api)]:
        monkeypatch.setattr(tf.utils.hub, name, value)
    monkeypatch.setattr(huggingface_hub.ModelCard, "load", no_card)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return files


def test_a_model_is_saved_with_its_plan_and_loads_as_stock_does(tmp_path):
    model = cases.mt5()
    model.save_pretrained(tmp_path / "stock")
    engine = stepped(model)
    model.save_pretrained(save_directory=tmp_path / "ours")
    stock, ours = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "ours"))
    assert Plan.from_dict(json.loads(ours.pop(PLAN_FILE))) == engine.plan
    assert ours == stock


@pytest.mark.parametrize(
    "copier", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_an_adapter_and_the_merged_model_get_the_plan(copier, tmp_path):
    model = cases.lora(cases.mt5())
    engine, model = pinned(model), copier(model)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert Plan.load(tmp_path / "adapter") == Plan.load(tmp_path / "merged") == engine.plan
    merged = tf.MT5ForConditionalGeneration.from_pretrained(tmp_path / "merged")
    assert AutoPrec(merged, config={"plan": tmp_path / "merged"}).plan.entries


def test_peft_loads_an_adapter_with_a_plan_without_a_word(tmp_path, recwarn):
    cases.mt5().save_pretrained(tmp_path / "base")
    model = cases.lora(tf.MT5ForConditionalGeneration.from_pretrained(tmp_path / "base"))
    model.add_adapter("second", LoraConfig(r=2, target_modules=["q"]))
    pinned(model)
    model.save_pretrained(tmp_path)
    recwarn.clear()
    for loaded in AutoPeftModel.from_pretrained(tmp_path), PeftModel.from_pretrained(cases.mt5(), tmp_path / "second"):
        assert Plan.from_dict(loaded.peft_config["default"].auto_mapping["autoprec_plan"]).entries
    assert not [warning for warning in recwarn if "autoprec" in str(warning.message)]
    assert Plan.load(tmp_path / "second").entries


@pytest.mark.parametrize("how", ["model", "adapter", "while saving"])
def test_a_push_to_the_hub_takes_the_plan_along(how, uploads, tmp_path):
    model = cases.lora(cases.mt5()) if how == "adapter" else cases.mt5()
    engine = pinned(model)
    if how == "while saving":
        (tmp_path / PLAN_FILE).write_text("an older one")
        model.save_pretrained(str(tmp_path), push_to_hub=True, repo_id="me/model")
    else:
        model.push_to_hub("me/model")
    assert Plan.from_dict(json.loads(uploads[PLAN_FILE])) == engine.plan
    assert any(name.endswith(".safetensors") for name in uploads)


@pytest.mark.parametrize("case", [cases.mt5, cases.Masked])
def test_trainer_saves_the_plan_in_any_folder(case, tmp_path):
    trainer = trained(case(), cases.rows([BATCH]), tmp_path / "run")
    trainer.save_model(tmp_path / "elsewhere")
    assert Plan.load(tmp_path / "elsewhere") == trainer.autoprec.plan


def test_accelerate_saves_the_plan_without_a_project_folder(tmp_path):
    accelerator, model = in_a_loop(cases.gemma3())
    plan, folders = accelerator.autoprec.plan, [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
    accelerator.save_model(model, folders[0])
    accelerator.save(model.state_dict(), folders[1] / "weights.pt")
    accelerator.save({"epoch": 1}, folders[3] / "notes.pt")
    optimizer = weakref.ref(accelerator._optimizers[0].optimizer)
    accelerator.free_memory()
    gc.collect()
    assert optimizer() is None
    model.save_pretrained(folders[2])
    assert plan.entries
    assert all(Plan.load(folder) == plan for folder in folders[:3])
    assert not (folders[3] / PLAN_FILE).exists()


def test_a_second_model_gets_its_own_part_and_leaves_a_checkpoints_plan_whole(tmp_path):
    accelerator, _, second = in_a_loop(cases.gemma3(), cases.mt5())
    plan = accelerator.autoprec.plan
    second.save_pretrained(tmp_path / "second")
    own = AutoPrec(cases.mt5(), config={"plan": tmp_path / "second"}).plan.policies
    assert own
    assert {f"@1.{name}" for name in own} == {name for name in plan.policies if name.startswith("@1")}
    accelerator.register_save_state_pre_hook(lambda *args: second.save_pretrained(Path(args[-1], "second")))
    accelerator.save_state(tmp_path / "state")
    second.save_pretrained(tmp_path / "state")
    assert Plan.load(tmp_path / "state") == plan
    checkpoints = Checkpoints("", lambda folder: (), print)
    assert checkpoints.faults(tmp_path / "state") == []
    (tmp_path / "state" / "second" / PLAN_FILE).unlink()
    assert [fault.fatal for fault in checkpoints.faults(tmp_path / "state")] == [False]


def test_only_the_first_rank_writes_and_only_while_the_plan_is_in_force(tmp_path, monkeypatch):
    model = cases.mt5()
    attributes = [set(vars(module)) for module in model.modules()]
    engine = stepped(model)
    model.save_pretrained(tmp_path, is_main_process=False)
    with monkeypatch.context() as patch:
        patch.setattr(Ranks, "is_first", False)
        model.save_pretrained(tmp_path)
    engine.remove()
    assert [set(vars(module)) for module in model.modules()] == attributes
    model.save_pretrained(tmp_path)
    assert not (tmp_path / PLAN_FILE).exists()


def test_a_plan_that_cannot_be_written_costs_no_weights(tmp_path, said):
    model = cases.mt5()
    pinned(model)
    (tmp_path / PLAN_FILE).mkdir()
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()
    assert "the weights are saved, but not their plan" in said()
