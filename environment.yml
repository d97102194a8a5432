# The compiler and libraries that weft needs, for a machine where you are not root. scripts/build makes this environment
# when it has to; see docs/install.md. environment-cuda.yml adds the CUDA toolkit.
name: weft
channels: [conda-forge, nodefaults]
dependencies:
  - gxx=14
  - binutils
  - conda-gcc-specs # It points the compiler at this environment's headers and libraries.
  - sysroot_linux-64=2.28 # What is built then runs on RHEL 8 and later.
  - cmake>=3.22
  - ninja
  - asio
  - cli11
  - fmt>=9,<13
  - nlohmann_json
  - tomlplusplus
  - xxhash
  # weft builds without the rest.
  - onednn=*=omp*
  - benchmark
  - eigen
  - gmock
  - gtest
  - python>=3.11
  - pip
