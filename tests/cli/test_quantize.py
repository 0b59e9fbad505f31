from tests.cli.test_cli import command


def test_quantize_then_generate(tiny, tmp_path):
    done = command("quantize", tiny("qwen3_moe"), tmp_path / "à 3 bits", "--bits", 3)
    assert "bits a weight" in done.stdout
    assert "2 matrices, such as model.layers.0.mlp.switch_mlp.down_proj" in done.stdout
    options = "--prompt", "Hi", "--max-tokens", 2, "--backend", "reference"
    assert "2 new" in command("generate", tmp_path / "à 3 bits", *options).stderr
