add_library(kernel-objects OBJECT base/arena.c base/buffer.c base/cores.c base/error.c base/mapping.c
            base/pool.c quant/rows.c)
target_include_directories(kernel-objects PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_compile_definitions(kernel-objects PRIVATE NB_VERSION="${PROJECT_VERSION}")
target_link_libraries(kernel-objects PUBLIC Threads::Threads m)
include(backend/sources.cmake)
nibble_library(nibble-kernels "Kernels for 4-bit weights" OBJECTS kernel-objects HEADERS kernels.h)

if(NIBBLE_ENGINE)
  find_package(PkgConfig REQUIRED)
  set(modules jansson libpcre2-8 libutf8proc)
  pkg_check_modules(engine_dependencies REQUIRED IMPORTED_TARGET GLOBAL ${modules})
  file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS quant/quantize*.c format/*.c text/*.c model/*.c engine/*.c)
  add_library(engine-objects OBJECT ${engine_sources})
  target_link_libraries(engine-objects PUBLIC kernel-objects PkgConfig::engine_dependencies)
  nibble_library(nibble "Runs 4-bit language models" OBJECTS kernel-objects engine-objects HEADERS engine.h litert.h
                 REQUIRES ${modules} LINKS ${engine_dependencies_LDFLAGS})
endif()
