import pytest
import torch

from emdr2_hf import EMDR2ForOpenQA, InputError
from emdr2_hf.modeling.devices import pick_device, pick_precision
from tiny import ASKED, GOLD, PASSAGES

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_cpu_computes_in_fp32_and_fp16_is_warned_of():
    assert pick_precision(torch.device("cpu")) == "fp32"
    with pytest.warns(UserWarning, match="overflows"):
        pick_precision(torch.device("cpu"), "fp16")
    with pytest.raises(InputError, match="Unknown device"):
        pick_device("gpu")


@cuda
@pytest.mark.parametrize("low_memory", [False, True])
def test_a_gpu_gives_the_cpus_loss_and_gradients(make_model, low_memory):
    models = [make_model(low_memory=low_memory).to(device) for device in ("cpu", pick_device())]
    losses = [model(**model.prepare(ASKED[:3], GOLD[:3])).loss for model in models]
    for loss in losses:
        loss.backward()
    assert losses[1].is_cuda
    results = [[loss, *(p.grad for p in model.parameters())] for loss, model in zip(losses, models, strict=True)]
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3, check_device=False)


@cuda
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_what_a_gpu_saves_opens_on_a_cpu(make_model, tmp_path, dtype):
    model = make_model(passages=None).cuda()
    model.index_passages(PASSAGES, dtype=dtype)
    model.save_pretrained(tmp_path)
    on_gpu, on_cpu = (
        model.answer(ASKED, num_beams=2),
        EMDR2ForOpenQA.from_pretrained(tmp_path).answer(ASKED, num_beams=2),
    )
    assert [(a.text, a.passages[0].id) for a in on_gpu] == [(a.text, a.passages[0].id) for a in on_cpu]
