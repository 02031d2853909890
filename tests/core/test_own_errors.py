"""A bug in autoprec fails a test, and is never passed off as a finding about the model."""

import cases
import pytest
from conformance.runs import EVERY, run
from support import engine_for, loss_of

from autoprec.precision.planning import planner
from autoprec.speedups.fusions import norm


@pytest.mark.parametrize("front_end", EVERY)
@pytest.mark.parametrize(("module", "name"), [(planner, "dataclasses"), (norm, "without_autocast")])
def test_a_name_error_in_the_planner_or_a_fusion_is_raised(module, name, front_end, monkeypatch, tmp_path):
    monkeypatch.delattr(module, name)
    with pytest.raises(NameError, match=name):
        run(front_end, cases.causal(), [cases.batch()], tmp_path)


def test_outside_the_tests_the_run_goes_on_and_says_whose_fault_it_is(monkeypatch, said):
    monkeypatch.delenv("AUTOPREC_STRICT")
    monkeypatch.delattr(planner, "dataclasses")
    engine = engine_for(model := cases.causal())
    engine.backward(lambda: loss_of(model, cases.batch()))
    engine.step()
    assert "because a bug in autoprec, and nothing in your model, raised NameError" in said()


def test_an_error_of_the_models_own_in_a_measuring_pass_is_a_finding(said):
    def fussy(module, inputs):
        return {}[0] if inputs[0].element_size() == 4 else None

    model = cases.causal()
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(fussy)
    engine = engine_for(model)
    engine.backward(lambda: loss_of(model, cases.batch()))
    assert engine.step()
    assert "a bug in autoprec" not in said()
    assert "verified" in said()
    engine.remove()
