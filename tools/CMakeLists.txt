find_package(PkgConfig REQUIRED)
pkg_check_modules(cli_dependencies REQUIRED IMPORTED_TARGET gnutls libedit libmicrohttpd libutf8proc)
find_library(csv_library csv REQUIRED) # libcsv has no pkg-config file

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS cli/*.c common/*.c server/*.c tables/*.c)
add_library(cli-objects OBJECT ${cli_sources})
target_include_directories(cli-objects PRIVATE .)
target_link_libraries(cli-objects PUBLIC nibble-hub harness json-reader PkgConfig::cli_dependencies ${csv_library}
                      Threads::Threads m)

# Linked twice: CMake pads the run path of a program that it will install with empty entries, and those would make
# build/nibble load libraries from the current folder.
foreach(target nibble-cli nibble-cli-installed)
  add_executable(${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME nibble)
  target_link_libraries(${target} PRIVATE cli-objects harness json-reader file-names privacy yyjson)
endforeach()
file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(nibble-cli-installed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                                                      INSTALL_RPATH $ORIGIN/${to_libraries})
install(TARGETS nibble-cli-installed)

if(NOT CMAKE_CROSSCOMPILING) # the page is written from what the command prints
  set(page ${PROJECT_BINARY_DIR}/nibble.1)
  add_custom_command(OUTPUT ${page}
                     COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/cli/man-page.sh $<TARGET_FILE:nibble-cli> > ${page}
                     DEPENDS cli/man-page.sh nibble-cli VERBATIM)
  add_custom_target(man-page ALL DEPENDS ${page})
  install(FILES ${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()
