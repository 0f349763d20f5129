"""The code in docs/using.md does what that page says."""

from pathlib import Path

import onnxruntime
import pytest
import torch

from support.scripts import run_code_blocks


@pytest.mark.in_ci
@pytest.mark.filterwarnings("ignore")
def test_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = run_code_blocks(Path(__file__).parents[2] / "docs/using.md")
    assert "Converted 2 of 2 layers.\nConverted 1 of 1 layers." in capsys.readouterr().out

    stock, model, images = names["stock"].eval(), names["model"], names["images"]
    assert [(type(m), {*vars(m)}) for m in model.modules()] == [
        (type(m), {*vars(m)}) for m in stock.modules()
    ]
    assert "cudnn_rnn" not in names["program"].graph_module.code
    torch.testing.assert_close(names["program"].module()(images), model(images))

    other = torch.randn(3, 1, 16, 20)
    (output,) = onnxruntime.InferenceSession("reader.onnx").run(None, {"images": other.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(other), rtol=1e-4, atol=1e-5)
