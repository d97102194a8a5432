# Compiler settings for every target of this project.

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "weft needs GCC 12 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Name "
                      "another in CXX and start a new build folder, or let `scripts/build --conda` fetch one.")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Parsing headers is most of the work, so a library's sources are compiled several at a time.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()

find_program(WEFT_CCACHE ccache)
if(WEFT_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${WEFT_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${WEFT_CCACHE})
endif()

# Designated initialisers that leave fields at their defaults are how options are passed throughout.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # It takes a reference into a JSON document for one into the temporary that named the field.
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
endif()
if(WEFT_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()
if(WEFT_SANITIZE)
  add_compile_options(-fsanitize=${WEFT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${WEFT_SANITIZE})
  if(WEFT_SANITIZE MATCHES undefined)
    # The checks on each use of a pointer double the time to compile. The folders that cast raw bytes turn these two on
    # again. A null pointer still crashes, and AddressSanitizer still checks every access.
    add_compile_options(-fno-sanitize=alignment,pointer-overflow,null,object-size,vptr)
    set(WEFT_POINTER_CHECKS -fsanitize=alignment,pointer-overflow)
  endif()
  if(WEFT_SANITIZE STREQUAL thread AND CMAKE_CXX_COMPILER_ID MATCHES Clang)
    # Clang's runtime would bring a second operator new beside the one with which the tests count allocations.
    add_link_options(-fno-sanitize-link-c++-runtime)
  endif()
endif()

# Unoptimised programs are large, and mold links them several times as fast.
if(PROJECT_IS_TOP_LEVEL AND CMAKE_BUILD_TYPE STREQUAL Debug)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=mold WEFT_LINKS_WITH_MOLD)
  if(WEFT_LINKS_WITH_MOLD)
    add_link_options(-fuse-ld=mold)
  endif()
endif()
