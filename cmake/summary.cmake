# What a build has and what it lacks. The same lines end the configuration and scripts/build, and `weft --version` prints
# them.

function(weft_has part)
  set_property(GLOBAL APPEND PROPERTY WEFT_HAS "${part}")
endfunction()

# weft_lacks(<part> <the cause and the way out>...)
function(weft_lacks part)
  string(CONCAT cause ${ARGN})
  set_property(GLOBAL APPEND_STRING PROPERTY WEFT_LACKS "\nLacks ${part}: ${cause}")
endfunction()

# Writes summary.txt and <weft/summary.h>, once every part has been decided.
function(weft_write_summary)
  get_property(has GLOBAL PROPERTY WEFT_HAS)
  get_property(lacks GLOBAL PROPERTY WEFT_LACKS)
  list(JOIN has ", " has)
  string(REPLACE GNU GCC compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  set(summary "weft ${PROJECT_VERSION}\nBuilt with ${compiler} and fmt ${fmt_VERSION}\nHas ${has}${lacks}")
  message(STATUS "${summary}")
  file(WRITE ${PROJECT_BINARY_DIR}/summary.txt "${summary}\n")
  file(CONFIGURE OUTPUT ${WEFT_INCLUDE_DIR}/weft/summary.h @ONLY
       CONTENT "#pragma once\n\nconstexpr const char* kBuildSummary = R\"summary(@summary@)summary\";\n")
endfunction()
