# shellcheck shell=bash
# Chooses where the compiler and libraries come from, for the scripts that source this file in the repository's root.
# docs/install.md describes the choice. build/toolchain remembers it, as one of these words:
#
#   apt      Debian's or Ubuntu's packages
#   conda    the environment in .conda; `cuda` is the same with the CUDA toolkit
#   active   an environment that the user has made from environment.yml, and activated
#   found    whatever CMake finds, for want of any other; `system` is the same by request

# Builds and tests share a login node with other people, so by default they take no more than 16 of its cores.
cores=$(nproc)
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$((cores < 16 ? cores : 16))}
export CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-$CMAKE_BUILD_PARALLEL_LEVEL}

# use_environment PREFIX
use_environment() {
  export CONDA_PREFIX=$1 PATH=$1/bin:$PATH CXX=$1/bin/g++ CMAKE_PREFIX_PATH=$1
}

# Installs the toolchain that is named, or else the best that can be had, and sets `toolchain` to its name.
install_toolchain() {
  toolchain=$1
  if [[ -z $toolchain && -f ${CONDA_PREFIX:-}/include/asio.hpp && -x $CONDA_PREFIX/bin/g++ ]]; then
    toolchain=active
  elif [[ -z $toolchain && -f build/toolchain ]]; then
    toolchain=$(grep -xE 'conda|cuda|system' build/toolchain) || true
  fi

  case $toolchain in
    conda) scripts/conda-env "$PWD/.conda" environment.yml ;;
    cuda) scripts/conda-env "$PWD/.conda" environment.yml environment-cuda.yml ;;
    "")
      toolchain=apt
      command -v apt-get >/dev/null && scripts/install build && return
      toolchain=conda
      local status=0
      scripts/conda-env "$PWD/.conda" environment.yml || status=$?
      ((status == 3)) || return "$status"
      toolchain=found
      echo "Going on with the compiler and libraries that CMake finds." >&2
      ;;
  esac
}

# use_toolchain NAME
use_toolchain() {
  case $1 in
    conda | cuda) use_environment "$PWD/.conda" ;;
    active) use_environment "$CONDA_PREFIX" ;;
  esac
}
