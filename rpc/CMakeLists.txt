add_compile_options(${WEFT_POINTER_CHECKS})

weft_library(rpc
  SOURCES agent.cpp autograd.cpp fiber.cpp future.cpp launch.cpp message.cpp pass.cpp payload.cpp references.cpp
          remote_module.cpp scheduler.cpp serve.cpp socket_transport.cpp thread_transport.cpp worker.cpp
  PUBLIC weft_train)
# The files share most of their headers and templates, so one batch is much quicker than two.
set_target_properties(weft_rpc PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
