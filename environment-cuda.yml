# What `scripts/build --cuda` adds to environment.yml. CUDA 12 runs on NVIDIA's drivers from 525 on.
name: weft
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - nccl>=2.27
  - cudnn>=9.16,<10
