# Each library is built once as objects. The shared library exports only the public names; the tests
# link the static one, to reach the rest.
function(nibble_library name)
  add_library(${name} SHARED)
  add_library(${name}-static STATIC)
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_link_libraries(${name}-static PUBLIC ${ARGN})
  target_include_directories(${name} INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

add_library(kernel-objects OBJECT base/arena.c base/buffer.c base/cores.c base/error.c base/mapping.c
            base/pool.c quant/rows.c)
target_include_directories(kernel-objects PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_compile_definitions(kernel-objects PRIVATE NB_VERSION="${PROJECT_VERSION}")
target_link_libraries(kernel-objects PUBLIC Threads::Threads m)
include(backend/sources.cmake)
nibble_library(nibble-kernels kernel-objects)

if(NIBBLE_ENGINE)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(engine_dependencies REQUIRED IMPORTED_TARGET GLOBAL jansson libpcre2-8 libutf8proc)
  file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS quant/quantize*.c format/*.c text/*.c model/*.c engine/*.c)
  add_library(engine-objects OBJECT ${engine_sources})
  target_link_libraries(engine-objects PUBLIC kernel-objects PkgConfig::engine_dependencies)
  nibble_library(nibble kernel-objects engine-objects)
endif()
