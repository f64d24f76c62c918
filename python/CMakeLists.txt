# The package carries the libraries and the command beside its modules. A wheel cannot hold links, so a library's
# file is named as its soname.
set(in_the_wheel DESTINATION nibble COMPONENT python EXCLUDE_FROM_ALL)
set(staged ${CMAKE_CURRENT_BINARY_DIR}/nibble)
foreach(library nibble nibble-hub)
  set(soname $<TARGET_SONAME_FILE_NAME:${library}>)
  install(PROGRAMS $<TARGET_FILE:${library}> RENAME ${soname} ${in_the_wheel})
  list(APPEND stage_libraries COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:${library}> ${staged}/${soname})
endforeach()
install(PROGRAMS $<TARGET_FILE:nibble-cli> ${in_the_wheel})
if(TARGET webgpu-headers AND WGPU_LIBRARY)
  set(wgpu ${PROJECT_BINARY_DIR}/libwgpu_native.so)
  install(PROGRAMS ${wgpu} ${in_the_wheel})
endif()

if(NIBBLE_TESTS)
  # The same package, under build/python, for the tests. Copies let the build folder be moved.
  file(GLOB modules CONFIGURE_DEPENDS nibble/*.py nibble/py.typed)
  add_custom_command(
    OUTPUT staged.stamp
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${staged}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${staged}
    COMMAND ${CMAKE_COMMAND} -E copy ${modules} ${wgpu} $<TARGET_FILE:nibble-cli> ${staged}
    ${stage_libraries}
    COMMAND ${CMAKE_COMMAND} -E touch staged.stamp
    DEPENDS ${modules} nibble nibble-hub nibble-cli
    COMMENT "Staging the Python package")
  add_custom_target(python-package ALL DEPENDS staged.stamp)
endif()
