"""What we assume of libraries' private parts. A failure here means that a library has changed, and so must we."""

import zipfile

import accelerate
import datasets
import faiss
import numpy as np
import openpyxl
import pytest
import torch
import transformers
from safetensors import safe_open

from emdr2_hf.core import internals
from emdr2_hf.index.faiss_search import flat_view
from emdr2_hf.index.vectors import HEADROOM, Vectors
from processes import Child


@pytest.fixture
def t5(backbone):
    return transformers.T5ForConditionalGeneration.from_pretrained(backbone("t5"))


def test_a_part_is_built_in_its_configs_dtype(t5):
    t5.config.dtype = torch.bfloat16
    assert internals.build_part(type(t5), t5.config).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:T5 overflows")
def test_fp32_weights_are_those_of_their_own_part(model, saved):
    half = type(model).from_pretrained(saved, dtype=torch.float16)
    kept = {name.split(".")[-2] for name, weight in half.named_parameters() if weight.dtype == torch.float32}
    assert kept == {"wo"}


@pytest.mark.parametrize(("kept", "prefix"), [(False, "question_encoder."), (True, "embeddings.")])
def test_renamed_weights_keep_their_new_names(backbone, tmp_path, kept, prefix):
    folder, renames = backbone("dpr-question"), {r"^question_encoder\.bert_model\.": ""}
    config = transformers.AutoConfig.from_pretrained(backbone("bert"))
    model = transformers.BertModel.from_pretrained(folder, config=config, key_mapping=renames, add_pooling_layer=False)
    if kept:
        internals.keep_renamed_weights(model)
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert any(name.startswith(prefix) for name in file.keys())  # noqa: SIM118


def test_an_initialised_module_is_left_alone(backbone):
    model = transformers.AutoModel.from_pretrained(backbone("bert"))
    model.marked, model.plain = (torch.nn.Linear(4, 4) for _ in range(2))
    internals.mark_initialised(model.marked)
    before = [layer.weight.clone() for layer in (model.marked, model.plain)]
    model.post_init()
    assert torch.equal(model.marked.weight, before[0]) and not torch.equal(model.plain.weight, before[1])


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_forgotten_tie_is_not_made_again(t5, forgotten):
    t5.lm_head.weight = torch.nn.Parameter(t5.lm_head.weight.detach().clone())
    if forgotten:
        internals.forget_tie(t5, "lm_head.weight")
    t5.tie_weights()
    assert (t5.lm_head.weight is t5.shared.weight) != forgotten


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_are_seen(register):
    handle = getattr(layer := torch.nn.Linear(1, 1), register)(print)
    assert internals.has_forward_hooks(layer)
    handle.remove()
    assert not internals.has_forward_hooks(layer)


def test_a_sheets_part_is_found_in_its_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.create_sheet("Second").append([4711])
    book.save(tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx", read_only=True)["Second"]
    assert b"4711" in zipfile.ZipFile(tmp_path / "a.xlsx").read(internals.sheet_part(sheet))


def test_a_change_in_place_is_counted():
    layer = torch.nn.Linear(2, 2)
    weight, bias = internals.changes_in_place(layer)
    with torch.no_grad():
        layer.bias[1] += 1
    assert internals.changes_in_place(layer)[0] == weight
    assert internals.changes_in_place(layer)[1] > bias


def test_offloading_is_seen():
    assert not internals.is_offloaded(layer := torch.nn.Linear(1, 1))
    assert internals.is_offloaded(accelerate.cpu_offload(layer, torch.device("cpu")))


def test_a_selection_of_rows_is_seen():
    rows = datasets.Dataset.from_dict({"n": [0, 1, 2]}).select([2, 0])
    assert datasets.Dataset(rows.data, indices_table=internals.row_order(rows))["n"][:] == [2, 0]


def test_accelerate_takes_another_precision_only_after_a_reset():
    code = """
import pytest
from accelerate import Accelerator
from emdr2_hf.core.internals import reset_accelerate
Accelerator(cpu=True, mixed_precision="bf16")
with pytest.raises(ValueError):
    Accelerator(cpu=True, mixed_precision="no")
reset_accelerate(keep_processes=False)
assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"
"""
    Child(code).wait()


@pytest.mark.parametrize(("dtype", "factory"), [("float32", "Flat"), ("float16", "SQfp16")])
def test_our_header_makes_the_bytes_that_faiss_would_write(dtype, factory):
    array = np.random.default_rng(0).normal(size=(7, 4)).astype(dtype)
    theirs = faiss.index_factory(4, factory, faiss.METRIC_INNER_PRODUCT)
    theirs.add(array.astype("float32"))
    expected, vectors = faiss.serialize_index(theirs), Vectors.collect([array], array.shape, dtype)
    assert flat_view(vectors).ntotal == 7 and len(expected) - array.nbytes <= HEADROOM
    assert bytes(vectors.buffer[-len(expected) :]) == bytes(expected)


def test_t5s_blocks_hold_only_what_the_fast_path_computes(backbone):
    """tests/modeling/test_fast_path.py compares the results. This notices a new part that those tests leave idle."""
    model = transformers.T5ForConditionalGeneration.from_pretrained(backbone("flan"))
    found = {name for name, _ in model.decoder.block[0].layer.named_modules() if name.count(".") > 0}
    parts = {
        "0.SelfAttention": ["q", "k", "v", "o", "relative_attention_bias"],
        "1.EncDecAttention": ["q", "k", "v", "o"],
        "2.DenseReluDense": ["wi_0", "wi_1", "wo", "dropout", "act"],
    }
    around = {f"{layer}.{name}" for layer in "012" for name in ("layer_norm", "dropout")}
    assert found == {*parts, *around, *(f"{part}.{name}" for part, names in parts.items() for name in names)}
