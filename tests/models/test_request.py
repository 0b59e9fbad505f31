import json

import pytest

import mir_graph as mg
from mir_graph.files import data_folder
from mir_graph.models.request import find_source
from tests.harness import assert_close
from tests.tiny import TINY


def write_request(folder, **changes):
    request = {"format": "mir-graph-plan-request", "version": 1, "config": TINY["qwen2"]}
    path = folder / "request.json"
    path.write_text(json.dumps(request | {"limits": {"max_batch": 2, "max_context": 64}} | changes))
    return path


@pytest.mark.parametrize("path", sorted(data_folder("plans").glob("*.json")), ids=lambda p: p.name)
def test_shipped_requests_are_found_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_source(f"plans/{path.name}").name == json.loads(path.read_text())["name"]


def test_random_weights_follow_the_seed_alike_on_every_backend(backend, tmp_path):
    def logits(backend, seed):
        with mg.load(write_request(tmp_path, seed=seed), backend=backend, max_batch=3) as model:
            assert (model.max_batch, model.max_context) == (3, 64)
            return model.step({model.sequence(): [1]}).logits.numpy()

    assert_close(logits(backend, 1), logits("reference", 1), 16)
    assert abs(logits(backend, 1) - logits(backend, 2)).max() > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "no plan request"),
        ({"limits": {"max_bach": 1}}, "Did you mean max_batch"),
        ({"limits": {"max_batch": 0}}, "max_batch"),
        ({"limits": {"split_kv": {"partition_tokens": -1}}}, "partition_tokens"),
        ({"config": {"model_type": "gpt2"}}, "gpt2"),
    ],
)
def test_a_bad_request_is_refused(tmp_path, changes, message):
    with pytest.raises(mg.CheckpointError, match=message):
        mg.load(write_request(tmp_path, **changes), backend="reference")


@pytest.mark.parametrize(
    "options",
    [
        {"kv_dtype": "int8"},
        {"max_batch": 0},
        {"max_step_tokens": 4},
        {"kv_memory_fraction": 2},
        {"backend": "gpu"},
    ],
)
def test_a_bad_option_is_refused_by_name(tiny, options):
    with pytest.raises(mg.UsageError, match=next(iter(options))):
        mg.load(tiny(), **{"backend": "reference", **options})
