# What `scripts/build --cuda` adds to environment.yml. The solver takes the newest CUDA that the driver allows; on a
# machine without one, CONDA_OVERRIDE_CUDA says what the GPU nodes have.
name: weft
channels: [conda-forge, nodefaults]
dependencies:
  - cuda-version>=12.8,<14
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - nccl>=2.27
  - cudnn>=9.16,<10
