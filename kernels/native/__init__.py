"""Private: the back ends that call the C ABI, on the CPU and on CUDA."""
