add_library(mesh_benchmark STATIC mesh_benchmark.cpp)
target_link_libraries(mesh_benchmark PUBLIC weft::weft PRIVATE benchmark::benchmark CLI11::CLI11)
# It only parses options and reports, and CLI11 is slow to optimise.
target_compile_options(mesh_benchmark PRIVATE -O0)

# weft_mesh_benchmark(<name> [arguments]) builds bin/<name>_bench, and runs it with those arguments as a test.
function(weft_mesh_benchmark name)
  add_executable(${name}_bench ${name}_bench.cpp)
  target_link_libraries(${name}_bench PRIVATE mesh_benchmark)
  add_test(NAME bench.${name} COMMAND ${name}_bench ${ARGN})
endfunction()

weft_mesh_benchmark(collectives --mesh dp=3,tp=2 --max-bytes 4096 --benchmark_min_time=0.001)
weft_mesh_benchmark(kernels --tokens 40 --hidden 64 --vocabulary 100 --benchmark_min_time=0.001)
target_sources(kernels_bench PRIVATE
  kernels/attention.cpp kernels/cases.cpp kernels/experts.cpp kernels/products.cpp kernels/rows.cpp)
target_include_directories(kernels_bench PRIVATE .)
if(WEFT_ONEDNN)
  target_sources(kernels_bench PRIVATE kernels/onednn_int8.cpp)
  target_compile_definitions(kernels_bench PRIVATE WEFT_ONEDNN)
  target_include_directories(kernels_bench SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_link_libraries(kernels_bench PRIVATE ${DNNL_LIBRARY} ${OpenMP_CXX_LIBRARIES})
endif()
weft_mesh_benchmark(ops --rows 16 --cols 16 --benchmark_min_time=0.00001)
weft_mesh_benchmark(step --mesh dp=2,tp=2 --model tiny --batch 2 --seq 16 --steps 1 --scaling)
weft_mesh_benchmark(files --model tiny --seq 16 --rounds 1)
weft_mesh_benchmark(models --mesh dp=2,tp=1 --model tiny --batch 2 --seq 16 --steps 1)
target_link_libraries(models_bench PRIVATE weft_gpt2)

add_executable(rpc_bench rpc_bench.cpp)
target_link_libraries(rpc_bench PRIVATE weft_rpc)
add_test(NAME bench.rpc COMMAND rpc_bench --quick)
