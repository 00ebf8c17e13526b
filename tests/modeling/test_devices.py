import pytest
import torch

from emdr2_hf import InputError
from emdr2_hf.modeling.devices import pick_device, pick_precision


def test_a_cpu_computes_in_fp32_and_fp16_is_warned_of():
    assert pick_precision(torch.device("cpu")) == "fp32"
    with pytest.warns(UserWarning, match="overflows"):
        pick_precision(torch.device("cpu"), "fp16")
    with pytest.raises(InputError, match="Unknown device"):
        pick_device("gpu")
