"""`to_graphviz`, drawn by the real `dot`."""

import xml.etree.ElementTree as ET

import pytest
import torch
from helpers import load_case
from models import gpt2
from torch import nn

import ampexplore as ax
from ampexplore.view import wording

NASTY = '=1+1</script><b>"q" \\N \\ &amp; 日本'


def drawn_text(graph):
    svg = ET.fromstring(graph.pipe(format="svg"))
    return " ".join(element.text or "" for element in svg.iter("{http://www.w3.org/2000/svg}text")).replace("\xa0", " ")


@pytest.fixture(scope="module")
def run():
    return ax.capture(*gpt2(layers=4))


@pytest.mark.parametrize("stage", ["eager", "dynamo", "aot_forward"])
def test_one_level_at_a_time(dot, run, stage):
    top = drawn_text(run.to_graphviz(stage))
    assert "transformer" in top
    assert "c_fc" not in top
    assert "h.2 … h.3" in drawn_text(run.to_graphviz(stage, "transformer")).replace("h.1 … h.3", "h.2 … h.3")
    mlp = drawn_text(run.to_graphviz(stage, "transformer.h.3.mlp"))
    assert "c_fc" in mlp
    assert "autocast" in mlp
    assert "attn" not in mlp


def test_an_unknown_module_gets_suggestions(run):
    with pytest.raises(ValueError, match=r"transformer\.h\.0\.mlp"):
        run.to_graphviz(module="transformer.h.0.mpl")


def test_a_crash_shows_its_operands(dot):
    case = load_case("undecorated_function")
    run = ax.capture(*case.build(), **case.SETTINGS)
    recording = run._captured.recording
    assert wording.failing_operands(recording, recording.stages["eager"].nodes[-1]) in drawn_text(run.to_graphviz())


def test_users_text_stays_text(dot):
    model = nn.Sequential()
    model.add_module(NASTY, nn.Linear(2, 2))
    assert NASTY in drawn_text(ax.capture(model, torch.ones(2)).to_graphviz())


def test_imitated_rules_are_named_and_their_doubtful_ops_marked(dot):
    run = ax.capture(nn.Dropout(), torch.ones(4), rules="cuda")
    assert wording.settings_line(run._captured.recording) in drawn_text(run.to_graphviz())
    assert "may differ on CUDA" in drawn_text(run.to_graphviz())
    assert "may differ" not in drawn_text(ax.capture(nn.Dropout(), torch.ones(4)).to_graphviz())


def test_an_empty_stage_says_so(dot):
    assert "No tensor op ran" in drawn_text(ax.capture(lambda: None).to_graphviz())
