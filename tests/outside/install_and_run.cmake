# Installs the build in `build`, moves the copy, and trains with its command and with a project that links it.
set(work ${build}/outside)
function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${work} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${work})
file(MAKE_DIRECTORY ${work})
run(${CMAKE_COMMAND} --install ${build} --prefix ${work}/installed)
file(RENAME ${work}/installed ${work}/moved)
if(EXISTS ${work}/moved/include/weft/kernels/cpu)
  message(FATAL_ERROR "A public header includes one of a back end's.")
endif()

execute_process(COMMAND ${work}/moved/bin/weft --version OUTPUT_VARIABLE version)
file(READ ${build}/summary.txt summary)
if(NOT version STREQUAL summary)
  message(FATAL_ERROR "weft --version says\n${version}but the build said\n${summary}")
endif()

run(moved/bin/weft train --model tiny --data moved/share/doc/weft/LICENSE --mesh dp=2 --batch 2 --seq 16 --steps 2)
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B project -G ${generator} -DCMAKE_CXX_COMPILER=${compiler}
    -DCMAKE_PREFIX_PATH=${work}/moved)
run(${CMAKE_COMMAND} --build project)
run(project/outside)

execute_process(COMMAND ldd ${work}/moved/bin/weft ${work}/project/outside OUTPUT_VARIABLE linked
                COMMAND_ERROR_IS_FATAL ANY)
if(linked MATCHES "lib(cuda|cublas|cudnn|nccl)[A-Za-z]*[.]so")
  message(FATAL_ERROR "These programs wouldn't start on a machine without CUDA:\n${linked}")
endif()
file(REMOVE_RECURSE ${work})
