find_package(PkgConfig REQUIRED)
pkg_check_modules(cli_dependencies REQUIRED IMPORTED_TARGET jansson libcurl libedit libmicrohttpd libutf8proc)
find_library(csv_library csv REQUIRED) # libcsv has no pkg-config file

file(GLOB cli_sources CONFIGURE_DEPENDS *.c ../server/*.c)
add_executable(nibble-cli ${cli_sources})
set_target_properties(nibble-cli PROPERTIES OUTPUT_NAME nibble)
target_link_libraries(nibble-cli PRIVATE nibble harness PkgConfig::cli_dependencies ${csv_library} Threads::Threads m)
