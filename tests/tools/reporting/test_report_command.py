"""`autoprec report`: real, large, damaged and oddly named runs."""

import dataclasses
import html.parser
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from autoprec import AutoPrec, Plan, Policy
from autoprec.core.plan.plan import Entry, Estimate, Layer, Measured, ModelId
from autoprec.tools.cli import main
from autoprec.tools.reporting.findings import Diagnosis, Finding, InferenceFinding, Verdict
from autoprec.tools.reporting.history import read_run
from autoprec.tools.reporting.page import diagnosis_page
from autoprec.tools.reporting.terminal import diagnosis_text

EVENTS, PLAN = "autoprec_events.jsonl", "autoprec_plan.json"
ODD = '</title><script>alert("x")</script>\x1b[2J\n\u202e\ud800'


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.size, self.tags, self.attributes, self.text = len(source), [], set(), ""
        self.feed(source)

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        self.attributes |= {key for key, _ in attributes}

    def handle_data(self, data):
        self.text += data


def plan_of(names, hot=()):
    layers = [Layer(name, True, 1.0, 0.01, 123_456.0 if name in hot else 9.0, 1e-7, 0.1) for name in names]
    entries = [Entry(name, Policy.RESCALED, "overflow", f"{name} is too large") for name in hot]
    return Plan(Policy.FP16, ModelId(names[0], len(names), ""), tuple(entries), 1024.0, 0.002, tuple(layers))


def line(step, kind="step", **fields):
    usual = {"loss": 1 / step, "loss_scale": 1024.0} if kind == "step" else {"message": f"a {kind}"}
    return json.dumps({"version": 1, "step": step, "kind": kind, **usual, **fields}) + "\n"


@pytest.fixture
def report(tmp_path, capsys):
    """Saves what it is given in the run's folder, and returns the terminal's text and the page."""

    def run(plan=None, lines=None):
        if plan is not None:
            plan.save(tmp_path / PLAN)
        if lines is not None:
            (tmp_path / EVENTS).write_text("".join(lines), encoding="latin-1")
        assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0
        return capsys.readouterr().out, Page((tmp_path / "page.html").read_text(encoding="utf-8"))

    return run


def test_a_real_run_shows_its_plan_ranges_loss_and_events(tmp_path, report):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    model[0].weight.data *= 1e5
    engine = AutoPrec(model, torch.optim.SGD(model.parameters(), 0.01), {"dtype": "fp16"}, output_dir=tmp_path)
    for factor in (1, 1, 1, float("nan"), 1):
        inputs = torch.randn(4, 8) * factor
        engine.backward(lambda inputs=inputs: model(inputs).square().mean())
        engine.step()
    out, page = report()
    for text in (out, page.text):
        for expected in ("5 (1 skipped)", "fp16-rescaled", engine.plan.entries[0].reason, "bad_batch"):
            assert expected in text
    assert page.tags.count("svg") == 5
    assert not {"src", "href"} & page.attributes
    assert not any(word in page.text for word in ("url(", "@import"))


def test_a_report_waits_for_no_heavy_import(tmp_path):
    plan_of(["a"]).save(tmp_path / PLAN)
    command = [sys.executable, "-X", "importtime", "-m", "autoprec", "report", ".", "--html", "page.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "autoprec.tools.reporting.page" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_the_page_is_written_though_the_outputs_reader_has_gone(tmp_path):
    plan_of(["a"]).save(tmp_path / PLAN)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "autoprec", "report", ".", "--html", "page.html"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False, cwd=tmp_path)
    os.close(writer)
    assert "Traceback" not in done.stderr
    assert "svg" in Page((tmp_path / "page.html").read_text()).tags


def test_a_large_model_and_a_long_run_stay_short_and_keep_the_outlier(report):
    names = [f"layers.{layer}.experts.{expert}.down" for layer in range(50) for expert in range(60)]
    lines = [line(step) + line(step, "scale") * (step % 7 == 0) for step in range(1, 10_001)]
    out, page = report(plan_of(names, hot=names[601:661]), lines)
    assert len(out.splitlines()) < 55
    assert "more groups of modules" in out
    assert page.size < 500_000
    assert all(f"experts.{expert}.down" in page.text for expert in range(60))
    assert "layers.10.experts.1.down and 7 beside it: 0.01 to 123,456" in page.text


def test_a_long_plan_is_cut_short_and_keeps_its_error_and_times(report):
    names = [f"part_{letter}{other}" for letter in "abcdef" for other in "abcdef"]
    figures = {"estimate": Estimate("T4", 1.1, 3.0, 0.9), "measured": Measured("Tesla T4", 0.25, 3 * 2**30)}
    measured = "measured on Tesla T4: 250 ms a step, and 3.0 GiB of memory at the peak"
    out, page = report(dataclasses.replace(plan_of(names, hot=names), **figures), [line(1)])
    assert "more groups of modules" in out
    for text in (out, page.text):
        for expected in ("against fp32: 0.2", "a pass takes 10% longer than stock's", measured):
            assert expected in text


def test_names_stay_text(report):
    plan = dataclasses.replace(plan_of([ODD], hot=[ODD]), measured=Measured(ODD, 1.0, 1.0))
    finding = Finding(Policy.FP16, Verdict.OVERFLOWS, None, (ODD,), plan, 0.05)
    diagnosis = Diagnosis(ODD, ODD, ODD, (finding,), InferenceFinding(None, None, 1e5, (ODD,), 0.02))
    run = report(plan, [line(1), line(2, ODD, message=ODD), line(2, "stop", message=ODD)])
    for out, page in (run, (diagnosis_text(diagnosis), Page(diagnosis_page(diagnosis)))):
        assert "script" not in page.tags
        for text in (out, page.text):
            assert '<script>alert("x")</script>\\x1b[2J\\n\\u202e\\ud800' in text
            assert text.replace("\n", "").isprintable()


def test_a_resumed_run_counts_each_step_once(tmp_path):
    first = [line(1), line(2, "skip"), line(2, loss="nan"), line(3, "skip"), line(3, loss="nan"), line(4)]
    (tmp_path / EVENTS).write_text("".join([*first, line(3, "resume"), line(3, loss=7.0)]))
    history = read_run(tmp_path)
    assert [(point.step, point.loss) for point in history.points] == [(1, 1.0), (2, None), (3, 7.0)]
    assert [(event.step, event.kind) for event in history.events] == [(2, "skip"), (3, "resume")]


def test_a_failing_stretch_folds_into_one_row_for_each_kind(report):
    out, _ = report(lines=[line(n, kind) for n in range(5, 25) for kind in ("bad_batch", "skip", "step")])
    assert out.count("step 5-24") == 2
    assert "20 skipped" in out


@pytest.mark.parametrize(
    ("plan", "lines", "expected"),
    [
        (plan_of(["a"]), None, f"There is no {EVENTS}"),
        (plan_of(["a"]), [], "No step has been recorded"),
        (None, [line(1, "stop", message="all frozen")], "all frozen"),
        (Plan(Policy.FP32, ModelId("M", 0, "")), [line(1, loss=None, loss_scale=1.0)], "1 (none skipped)"),
        (None, [line(1, loss=10**400, loss_scale=-1), line(2, loss=0, loss_scale="inf")], "0 at first"),
        (None, [line(1), "\xff\x00\n", "[" * 9999 + "\n", line(2), line(3)[:30]], "line 2, line 3, line 5"),
    ],
)
def test_what_is_left_of_a_run_is_shown(plan, lines, expected, report):
    out, page = report(plan, lines)
    assert expected in out
    assert expected in page.text


def test_a_saved_plan_is_a_report_too(tmp_path, capsys):
    plan_of(["a"], hot=["a"]).save(tmp_path / "fp16.json")
    assert main(["report", str(tmp_path / "fp16.json")]) == 0
    assert "123,456 in a" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (f"run/{EVENTS}", line(1, version=2), "Upgrade autoprec"),
        (f"run/{PLAN}", '{"version": 99}', "Upgrade autoprec"),
        (f"run/{PLAN}", '{"version": 1, "dt', "not valid JSON"),
        (f"run/first/{PLAN}", "", "Runs inside it"),
        ("elsewhere", "", "does not exist"),
    ],
)
def test_what_cannot_be_shown_is_refused(name, content, message, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(content)
    assert main(["report", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
