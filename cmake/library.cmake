# Makes and installs a library, in three forms of the same OBJECTS:
#   NAME           shared
#   NAME-static    with the same few global symbols
#   NAME-internal  static, with all symbols, for the tests; not installed
# REQUIRES names the pkg-config modules that it needs, and LINKS gives their linker flags. ON_TOP_OF names another
# of these libraries that it calls.
function(nibble_library name description)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" ON_TOP_OF "OBJECTS;HEADERS;REQUIRES;LINKS")
  add_library(${name}-internal STATIC EXCLUDE_FROM_ALL)
  target_link_libraries(${name}-internal PUBLIC ${arg_OBJECTS})

  add_library(${name} SHARED)
  target_link_libraries(${name} PRIVATE ${arg_OBJECTS})
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  # The path lets dlopen find a wgpu-native that lies beside the library, or where it is installed.
  set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${abi_version}
                                           INSTALL_RPATH $ORIGIN:$ORIGIN/nibble BUILD_WITH_INSTALL_RPATH ON)

  # Hidden symbols would still clash in a static link. Once all is one object, they can be made local.
  list(TRANSFORM arg_OBJECTS REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE parts)
  if(CUDAToolkit_FOUND AND NOT arg_ON_TOP_OF)
    list(APPEND parts $<TARGET_FILE:CUDA::cudart_static>)
  endif()
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -Wl,--force-group-allocation -o ${name}.o ${parts}
    COMMAND ${CMAKE_OBJCOPY} --localize-hidden --wildcard --keep-global-symbol=nb_* ${name}.o
    DEPENDS ${arg_OBJECTS} ${parts}
    COMMAND_EXPAND_LISTS VERBATIM)
  add_library(${name}-static STATIC ${name}.o)
  set_target_properties(${name}-static PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE C
                                                  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  set(system_libraries -lm -ldl -lrt -lpthread)
  target_link_libraries(${name}-static INTERFACE ${arg_LINKS} ${system_libraries})

  if(arg_ON_TOP_OF)
    target_link_libraries(${name} PUBLIC ${arg_ON_TOP_OF})
    target_link_libraries(${name}-static INTERFACE ${arg_ON_TOP_OF}-static)
  endif()

  foreach(target ${name} ${name}-static)
    target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    install(TARGETS ${target} EXPORT nibble INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endforeach()
  list(TRANSFORM arg_HEADERS PREPEND ${PROJECT_SOURCE_DIR}/include/nibble/)
  install(FILES ${arg_HEADERS} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/nibble)

  # Relative, because `cmake --install --prefix` comes after this, and an installed tree may be moved.
  file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  list(JOIN arg_REQUIRES " " requires)
  list(JOIN system_libraries " " system_libraries)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/library.pc.in ${name}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
