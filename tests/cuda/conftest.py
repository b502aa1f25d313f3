from support import gpus

gpu = gpus.fixture("emulated-cupy", "emulated-torch", "gpu-cupy", "gpu-torch")
# PyTorch's emulation has only one stream.
streaming_gpu = gpus.fixture("emulated-cupy", "gpu-cupy", "gpu-torch")
torch_gpu = gpus.fixture("emulated-torch", "gpu-torch")
emulated = gpus.fixture("emulated-cupy")
real_gpu = gpus.fixture("gpu-torch")
