# Finds the CUDA toolkit and NCCL. Where both are present it sets WEFT_HAS_CUDA, and defines the targets weft::cudart,
# weft::cublasLt, weft::nccl and weft::cudnn; WEFT_HAS_CUDNN says whether the last has anything in it, and
# WEFT_HAS_CUTLASS whether Hopper's kernels can be built. With WEFT_CUDA_HOST those are the doubles in tests/cuda_host,
# and nvcc compiles nothing.
#
# A program links none of NVIDIA's shared libraries. CUDA's runtime is static, and runtime/cuda/lazy loads the others at
# their first call, from the folders that this file puts on the program's run path.

set(WEFT_HAS_CUDA OFF)
if(NOT WEFT_CUDA AND NOT WEFT_CUDA_HOST)
  weft_lacks(CUDA "WEFT_CUDA is off.")
  return()
endif()

find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND)
  weft_lacks(CUDA "nvcc was not found. Put a toolkit's bin folder on PATH, or run `scripts/build --cuda`.")
  return()
endif()
set(toolkit "CUDA ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")

# Gives up on the toolkit that was found, and forgets it so that the next configuration looks again.
macro(weft_refuse_toolkit cause)
  weft_lacks(CUDA "${cause} Put another toolkit on PATH, or run `scripts/build --cuda`.")
  get_directory_property(found CACHE_VARIABLES)
  list(FILTER found INCLUDE REGEX "^CUDA_|^CUDAToolkit_.*(DIR|DIRECTORIES|EXECUTABLE|FILE)$")
  foreach(variable IN LISTS found)
    unset(${variable} CACHE)
  endforeach()
  return()
endmacro()

if(CUDAToolkit_VERSION_MAJOR LESS 12)
  weft_refuse_toolkit("nvcc is from ${toolkit}, and weft needs 12 or later.")
endif()
if(NOT WEFT_CUDA_HOST)
  if(NOT DEFINED CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(DEFINED ENV{CUDAHOSTCXX})
    set(CMAKE_CUDA_HOST_COMPILER $ENV{CUDAHOSTCXX})
  elseif(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  # Each nvcc refuses the compilers that are newer than itself.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 -x cu -E /dev/null
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(refused)
    message(STATUS "nvcc says: ${complaint}")
    weft_refuse_toolkit("the nvcc of ${toolkit} doesn't work with ${CMAKE_CUDA_HOST_COMPILER}.")
  endif()
endif()

# PyTorch's wheels bring NCCL and cuDNN with their headers. They are the last place to look.
execute_process(COMMAND python3 -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                OUTPUT_VARIABLE wheels ERROR_QUIET)
function(weft_find_nvidia name version)
  string(TOUPPER ${name} NAME)
  set(places HINTS $ENV{${NAME}_ROOT} ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR} PATHS ${wheels})
  find_path(WEFT_${NAME}_INCLUDE_DIR ${name}.h ${places} PATH_SUFFIXES include ${name}/include)
  find_library(WEFT_${NAME}_LIBRARY NAMES lib${name}.so.${version} ${places} PATH_SUFFIXES lib ${name}/lib)
endfunction()
weft_find_nvidia(nccl 2)
if(NOT WEFT_NCCL_INCLUDE_DIR OR NOT WEFT_NCCL_LIBRARY)
  weft_lacks(CUDA "${toolkit} was found, but NCCL was not. Set NCCL_ROOT, or run `scripts/build --cuda`.")
  return()
endif()
set(WEFT_HAS_CUDA ON)

foreach(library cudart cublasLt nccl cudnn)
  add_library(weft_${library} INTERFACE)
  add_library(weft::${library} ALIAS weft_${library})
  target_include_directories(weft_${library} SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${WEFT_NCCL_INCLUDE_DIR})
  # NVTX is all headers, and loads a profiler's library if one is attached.
  target_link_libraries(weft_${library} INTERFACE ${CMAKE_DL_LIBS})
endforeach()

set(WEFT_HAS_CUDNN ON)
set(WEFT_HAS_CUTLASS ON)
if(WEFT_CUDA_HOST)
  weft_has("the CUDA back end on the host harness")
else()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  weft_has("${toolkit} (architectures ${architectures}), cuBLASLt, NCCL")
  target_link_libraries(weft_cudart INTERFACE CUDA::cudart_static)

  function(weft_load_lazily library file)
    get_filename_component(folder ${file} DIRECTORY)
    target_link_directories(weft_${library} INTERFACE ${folder})
    # CMake never names /usr/include, and a compiler with a sysroot of its own, like conda's, doesn't look there.
    target_compile_options(weft_${library} INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-idirafter/usr/include>)
  endfunction()
  weft_load_lazily(cublasLt ${CUDA_cublasLt_LIBRARY})
  weft_load_lazily(nccl ${WEFT_NCCL_LIBRARY})

  weft_find_nvidia(cudnn 9)
  find_path(WEFT_CUDNN_FRONTEND_DIR cudnn_frontend.h HINTS ${PROJECT_BINARY_DIR}/cudnn-frontend/include NO_DEFAULT_PATH)
  if(NOT WEFT_CUDNN_INCLUDE_DIR OR NOT WEFT_CUDNN_LIBRARY)
    set(WEFT_HAS_CUDNN OFF)
    weft_lacks(cuDNN "its version 9 was not found, so attention on GPUs runs on weft's own kernels. Set CUDNN_ROOT.")
  elseif(NOT WEFT_CUDNN_FRONTEND_DIR)
    set(WEFT_HAS_CUDNN OFF)
    weft_lacks(cuDNN "its frontend was not found, so attention on GPUs runs on weft's own kernels. "
                     "`scripts/wheel cudnn-frontend` fetches it.")
  else()
    weft_has(cuDNN)
    target_include_directories(weft_cudnn SYSTEM INTERFACE ${WEFT_CUDNN_INCLUDE_DIR} ${WEFT_CUDNN_FRONTEND_DIR})
    target_compile_definitions(weft_cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
    weft_load_lazily(cudnn ${WEFT_CUDNN_LIBRARY})
  endif()

  find_path(WEFT_CUTLASS_DIR cute/tensor.hpp HINTS ${PROJECT_BINARY_DIR}/cutlass/cutlass_library/source/include
            NO_DEFAULT_PATH)
  if(WEFT_CUTLASS_DIR)
    weft_has("kernels for Hopper")
  else()
    set(WEFT_HAS_CUTLASS OFF)
    weft_lacks("kernels for Hopper" "CUTLASS was not found. `scripts/wheel cutlass` fetches it.")
  endif()
endif()

# weft_cuda_kernels(<folder> [HOPPER] <file.cu>...) adds kernels to weft_<folder>. HOPPER's are on CUTLASS, for sm_90a.
function(weft_cuda_kernels folder)
  cmake_parse_arguments(ARG HOPPER "" "" ${ARGN})
  set(sources ${ARG_UNPARSED_ARGUMENTS})
  set(kernels weft_${folder}_cu)
  if(ARG_HOPPER)
    set(kernels weft_${folder}_hopper)
  endif()
  # A target of their own, outside the others' C++20 requirement, which CMake before 3.25.2 can't pass on to nvcc.
  add_library(${kernels} OBJECT ${sources})
  target_include_directories(${kernels} PRIVATE ${WEFT_INCLUDE_DIR})
  target_link_libraries(${kernels} PRIVATE weft::cudart)
  if(WEFT_CUDA_HOST)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
    target_link_libraries(${kernels} PRIVATE weft_cuda_shim)
  else()
    target_compile_options(${kernels} PRIVATE -std=c++20 --expt-relaxed-constexpr)
    set_target_properties(${kernels} PROPERTIES UNITY_BUILD OFF)
    if(ARG_HOPPER)
      set_target_properties(${kernels} PROPERTIES CUDA_ARCHITECTURES OFF)
      # An assertion is a function call, and ptxas makes products wait for each other around one.
      target_compile_options(${kernels} PRIVATE -gencode=arch=compute_90a,code=sm_90a -DNDEBUG)
      target_include_directories(${kernels} SYSTEM PRIVATE ${WEFT_CUTLASS_DIR})
    endif()
  endif()
  target_sources(weft_${folder} PRIVATE $<TARGET_OBJECTS:${kernels}>)
endfunction()
