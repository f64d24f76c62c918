# The package carries the library and the command beside its modules.
if(SKBUILD)
  set_target_properties(nibble-cli PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS nibble nibble-cli DESTINATION nibble)
elseif(NIBBLE_TESTS)
  # The same package, under build/python, for the tests. Copies let the build folder be moved.
  file(GLOB modules CONFIGURE_DEPENDS nibble/*.py nibble/py.typed)
  set(staged ${CMAKE_CURRENT_BINARY_DIR}/nibble)
  add_custom_command(
    OUTPUT staged.stamp
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${staged}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${staged}
    COMMAND ${CMAKE_COMMAND} -E copy ${modules} $<TARGET_FILE:nibble> $<TARGET_FILE:nibble-cli> ${staged}
    COMMAND ${CMAKE_COMMAND} -E touch staged.stamp
    DEPENDS ${modules} nibble nibble-cli
    COMMENT "Staging the Python package")
  add_custom_target(python-package ALL DEPENDS staged.stamp)
endif()
