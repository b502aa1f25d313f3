#!/bin/sh
# Prints the folder of nvcc. If there is none, it first installs NVIDIA's wheels under build/.
set -eu
cd "$(dirname "$0")/../.."
wheels=$PWD/build/nvcc
nvcc=$(PATH=$PATH:/usr/local/cuda/bin:$wheels/nvidia/cu13/bin command -v nvcc) || {
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$wheels" 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*' >&2
    nvcc=$wheels/nvidia/cu13/bin/nvcc
}
"$nvcc" --version >&2
dirname "$nvcc"
