# A project of a user's own. It takes weft from where it is installed or, given WEFT_GIT_URL, from there.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

if(WEFT_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(weft GIT_REPOSITORY ${WEFT_GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(weft)
else()
  find_package(weft 0.1 REQUIRED)
endif()

add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE weft::weft)
