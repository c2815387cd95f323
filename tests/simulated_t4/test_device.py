"""The simulated T4 refuses and hides what a GPU would. Tests that take `gpu` check that on one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def test_tensors_of_the_host_and_the_device_do_not_mix(gpu):
    x = torch.ones(3, device=gpu)
    assert (x[1:] * torch.tensor(2)).device == gpu and x.cpu().is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()


def test_another_thread_has_the_device_too(gpu):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.ones, 3, device=gpu).result().is_cuda


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


def test_a_capture_does_nothing_and_a_replay_reads_the_buffers_anew(gpu):
    x, factor = torch.ones(2, device=gpu), [2]
    graph, result = captured(lambda: x.add_(1) * factor[0] + 1)
    assert x.tolist() == [1, 1]
    x[1], factor[0] = 5, 100
    graph.replay()
    assert (x.tolist(), result.tolist()) == ([2, 6], [5, 13])


@pytest.mark.parametrize(
    "step",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x[[0]], lambda x: x.new_tensor([1])],
)
def test_a_capture_forbids_what_waits(t4, step):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="stream is capturing"):
        captured(lambda: step(x))


def test_a_graph_does_not_keep_its_input_alive(t4):
    graph, _ = captured(torch.ones(2, device="cuda").exp)
    with pytest.raises(RuntimeError, match="freed after its capture"):
        graph.replay()


def test_a_copy_to_the_host_arrives_with_the_wait_for_it(t4):
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert host.isnan().all()
    event.synchronize()
    assert host.tolist() == [1, 1]


def test_freed_memory_stays_reserved_until_the_cache_is_emptied(t4):
    free = torch.cuda.mem_get_info()[0]
    torch.empty(1 << 20, device="cuda")
    assert torch.cuda.mem_get_info()[0] == free - (4 << 20)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free


def test_more_than_is_free_cannot_be_allocated(t4):
    t4.memory.total -= t4.memory.free - 1024
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1025, dtype=torch.uint8, device="cuda")
