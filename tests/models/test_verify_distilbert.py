"""torch's older exporter spells transformers' mask with a Gather that QNN gets wrong for every row but the first."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from warm_compiler import warm_compiler

import qnn_exec as qe

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.filterwarnings("ignore")
def test_verify_catches_distilbert_and_the_rewrite_mends_it(tmp_path):
    model, path = AutoModelForSequenceClassification.from_pretrained(NAME).eval(), tmp_path / "distilbert.onnx"
    texts = ["A moving and funny film that I loved.", "Dull."]
    encoded = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    inputs = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    torch.onnx.export(
        model, tuple(inputs.values()), path, input_names=list(inputs), output_names=["logits"], dynamo=False
    )

    with warm_compiler(without_rule=lambda: "any for Gather"):
        report = qe.verify(path, inputs, cache=False)
    assert (report.node, report.op) == ("/distilbert/Gather_1", "Gather")
    assert [error > 0.03 for error in report.outputs["logits"].errors] == [False, True]

    with qe.compile_onnx(path, backend="sim") as context, torch.no_grad():
        assert [part.device for part in context.graph().parts] == ["npu"]
        np.testing.assert_allclose(context.graph().run(inputs)["logits"], model(**inputs).logits, atol=0.05)
