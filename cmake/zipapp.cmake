# Usage: cmake -DSCRIPTS=<folder> -DOUT=<file> -P zipapp.cmake
# Packs weft-tokenize into one executable file, as Python's zipapp does, so that it can be copied anywhere and building
# needs no Python.

set(stage ${OUT}.parts)
file(REMOVE_RECURSE ${stage})
file(GLOB modules RELATIVE ${SCRIPTS} ${SCRIPTS}/weft_tokenize/*.py)
foreach(module IN LISTS modules)
  configure_file(${SCRIPTS}/${module} ${stage}/${module} COPYONLY)
endforeach()
configure_file(${SCRIPTS}/tokenize_text.py ${stage}/__main__.py COPYONLY)
file(WRITE ${stage}/first-line "#!/usr/bin/env python3\n")
execute_process(COMMAND ${CMAKE_COMMAND} -E tar cf archive --format=zip __main__.py ${modules}
                WORKING_DIRECTORY ${stage} COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${CMAKE_COMMAND} -E cat first-line archive OUTPUT_FILE ${OUT}
                WORKING_DIRECTORY ${stage} COMMAND_ERROR_IS_FATAL ANY)
file(CHMOD ${OUT} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
file(REMOVE_RECURSE ${stage})
