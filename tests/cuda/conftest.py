import pytest

from support import gpus

gpu = gpus.fixture("emulated-cupy", "emulated-torch", "gpu-cupy", "gpu-torch")
# PyTorch's emulation has only one stream.
streaming_gpu = gpus.fixture("emulated-cupy", "gpu-cupy", "gpu-torch")
torch_gpu = gpus.fixture("emulated-torch", "gpu-torch")
emulated = gpus.fixture("emulated-cupy")
real_gpu = gpus.fixture("gpu-torch")


@pytest.fixture
def world_of_one(torch_gpu, tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo"), monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    backend = "gloo" if torch_gpu.emulated else "nccl"
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
