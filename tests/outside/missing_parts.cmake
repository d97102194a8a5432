# Configures `source` under `work` as if libraries were missing, and checks what the build then says.
file(REMOVE_RECURSE ${work})

# A toolkit that has just what CMake looks for, and an nvcc that compiles nothing.
function(make_toolkit version)
  set(toolkit ${work}/cuda-${version})
  file(WRITE ${toolkit}/bin/nvcc "#!/bin/sh\necho 'release ${version}, V${version}.1'\n[ \"$1\" = --version ]\n")
  file(CHMOD ${toolkit}/bin/nvcc PERMISSIONS OWNER_READ OWNER_EXECUTE)
  file(WRITE ${toolkit}/include/cuda_runtime.h "")
  file(WRITE ${toolkit}/lib64/libcudart.so "")
endfunction()

# Sets `said` to the summary, or to the errors of a configuration that failed.
function(configure)
  execute_process(COMMAND ${CMAKE_COMMAND} -S ${source} -B ${work}/build -G ${generator} -DCMAKE_CXX_COMPILER=${compiler}
                          ${ARGN} RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE said)
  if(NOT failed)
    file(READ ${work}/build/summary.txt said)
  endif()
  string(REGEX REPLACE "[ \n]+" " " said "${said}")
  set(said "${said}" PARENT_SCOPE)
endfunction()

function(expect)
  foreach(pattern IN LISTS ARGN)
    if(NOT said MATCHES "${pattern}")
      message(FATAL_ERROR "Expected \"${pattern}\" in: ${said}")
    endif()
  endforeach()
endfunction()

set(hide -DCMAKE_DISABLE_FIND_PACKAGE_)
make_toolkit(11.8)
configure(-DCUDAToolkit_ROOT=${work}/cuda-11.8 ${hide}GTest=ON ${hide}benchmark=ON ${hide}OpenMP=ON)
expect("Has CPU kernels Lacks oneDNN" "Lacks tests" "Lacks benchmarks" "Lacks CUDA: nvcc is from CUDA 11.8")

# The same build folder finds what has come since.
make_toolkit(12.2)
configure(-DCUDAToolkit_ROOT=${work}/cuda-12.2 ${hide}GTest=OFF)
expect("Has CPU kernels, tests" "Lacks CUDA: the nvcc of CUDA 12.2 doesn't work with")

configure(${hide}fmt=ON ${hide}CLI11=ON)
expect("not found: fmt 9 or later, CLI11 2.1 or later" "scripts/build --conda")
file(REMOVE_RECURSE ${work})
