import numpy as np
import pytest
from tosa_tools import tosa_reference_model

import compiler
from compiler.runtime import tosa_pieces
from tests.recipes.nets import conv_net, language_model


@pytest.mark.parametrize(
    ("net", "keys"),
    [
        (conv_net, {"quantize": "int8-integer"}),
        (conv_net, {"quantize": "fp16", "weights": "external"}),
        (lambda: language_model("llama", intermediate_size=96, use_cache=False), {"quantize": "int4-weight"}),
    ],
)
def test_pieces_give_the_bits_of_the_whole_file(net, keys, tmp_path, monkeypatch):
    model, example, _ = net()
    bundle = compiler.convert(model, example, target="tosa", out_dir=tmp_path, max_loss=None, verify=False, **keys)
    inputs = {bundle.manifest["programs"][0]["inputs"][0]["name"]: example[0].numpy()}
    run, sizes = tosa_reference_model.run, []
    monkeypatch.setattr(tosa_reference_model, "run", lambda data, *rest: sizes.append(len(data)) or run(data, *rest))
    monkeypatch.setattr(tosa_pieces, "_PIECE_OPERATORS", 10**9)
    whole = bundle.run(**inputs)
    assert sizes == [(tmp_path / "main.tosa").stat().st_size]

    monkeypatch.setattr(tosa_pieces, "_PIECE_ELEMENTS", 3000)
    np.testing.assert_equal(compiler.load_bundle(tmp_path).run(**inputs), whole)
    assert len(sizes) > 5 and ("weights" in keys or min(sizes) < 0.8 * sizes[0])

    sizes.clear()
    monkeypatch.setattr(tosa_pieces, "_PIECE_ELEMENTS", 10**9)
    monkeypatch.setattr(tosa_pieces, "_PIECE_OPERATORS", 3)
    np.testing.assert_equal(compiler.load_bundle(tmp_path).run(**inputs), whole)
    assert len(sizes) > 3
