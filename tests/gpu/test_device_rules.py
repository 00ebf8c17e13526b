"""What the other tests here rely on. With --gpu, this shows that CUDA has the rules of the simulated device."""

import pytest
import torch

MIXED = {
    "add": lambda there, here: there + here,
    "in place": lambda there, here: here.mul_(there),
    "product": lambda there, here: there @ here,
    "join": lambda there, here: torch.cat([there, here]),
    "where": lambda there, here: torch.where(here > 0, there, 0),
    "mask": lambda there, here: there.masked_fill(here > 0, 0),
    "gather": lambda there, here: there.gather(0, here.long()),
    "embedding": lambda there, here: torch.nn.functional.embedding(here.long(), there),
    "index": lambda there, here: here[there.long()],
    "assign": lambda there, here: there.index_put_((torch.tensor([0, 1]),), here),
    "layer": lambda there, here: torch.nn.Linear(2, 2)(there),
}


@pytest.mark.parametrize("name", MIXED)
def test_operands_on_two_devices_are_refused(gpu, name):
    here = torch.ones(2, 2)
    MIXED[name](here.clone(), here.clone())
    with pytest.raises(RuntimeError, match="device"):
        MIXED[name](here.to(gpu), here)


def test_numpy_is_refused(gpu):
    with pytest.raises(TypeError, match="cpu"):
        torch.ones(2, device=gpu).numpy()


def test_single_numbers_and_positions_may_come_from_the_cpu(gpu):
    values = torch.arange(4.0, device=gpu)
    found = values[torch.tensor([3, 1])] * torch.tensor(2.0)
    assert (found.device.type, found.tolist()) == (gpu, [6.0, 2.0])


def test_a_view_shares_memory_and_a_copy_does_not(gpu):
    here = torch.zeros(2, 2)
    there = here.to(gpu)
    there[0].add_(1)
    assert (there.tolist(), here.tolist()) == ([[1, 1], [0, 0]], [[0, 0], [0, 0]])


def test_the_device_draws_from_a_generator_of_its_own(gpu):
    torch.manual_seed(0)
    of_cpu, first = torch.get_rng_state(), torch.rand(8, device=gpu)
    assert torch.equal(torch.get_rng_state(), of_cpu)
    assert not torch.equal(torch.rand(8, device=gpu), first)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(8, device=gpu), first)


def test_only_the_devices_own_autocast_applies(gpu):
    values = torch.ones(2, 2, device=gpu)
    with torch.autocast("cpu", torch.bfloat16):
        assert (values @ values).dtype == torch.float32
    with torch.autocast(gpu, torch.bfloat16):
        product = values @ values
        assert (product.dtype, product.softmax(-1).dtype) == (torch.bfloat16, torch.float32)
