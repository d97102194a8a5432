find_program(WEFT_PYTHON python3)
if(WEFT_PYTHON AND NOT WEFT_SANITIZE)
  add_test(NAME gpu_check COMMAND ${WEFT_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/gpu_check_test.py)
endif()
