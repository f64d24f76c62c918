add_library(containers OBJECT base/arena.c base/buffer.c base/meter.c)
target_include_directories(containers PUBLIC ${PROJECT_SOURCE_DIR}/include .)
add_library(kernel-objects OBJECT base/cgroup.c base/cores.c base/error.c base/mapping.c base/memory.c base/pool.c
                                  quant/layouts.c quant/rows.c)
target_include_directories(kernel-objects PUBLIC ${PROJECT_SOURCE_DIR}/include .)
target_compile_definitions(kernel-objects PRIVATE NB_VERSION="${PROJECT_VERSION}")
target_link_libraries(kernel-objects PUBLIC Threads::Threads m)
include(backend/sources.cmake)
nibble_library(nibble-kernels "Kernels for 4-bit weights" OBJECTS kernel-objects containers HEADERS kernels.h)

if(NIBBLE_ENGINE)
  find_package(PkgConfig REQUIRED)
  set(modules libpcre2-8 libutf8proc)
  pkg_check_modules(engine_dependencies REQUIRED IMPORTED_TARGET GLOBAL ${modules})
  file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS quant/quantize*.c format/*.c text/*.c grammar/*.c model/*.c
       engine/*.c)
  add_library(engine-objects OBJECT ${engine_sources})
  target_link_libraries(engine-objects PUBLIC kernel-objects PkgConfig::engine_dependencies)
  include(${PROJECT_SOURCE_DIR}/cmake/yyjson.cmake)
  target_link_libraries(engine-objects PUBLIC yyjson)
  add_library(json-reader OBJECT json/read.c)
  target_include_directories(json-reader PUBLIC ${PROJECT_SOURCE_DIR}/include .)
  target_link_libraries(json-reader PUBLIC yyjson)
  add_library(privacy OBJECT privacy/privacy.c)
  target_include_directories(privacy PUBLIC .)
  add_library(file-names OBJECT names/checkpoint.c names/shards.c)
  target_include_directories(file-names PUBLIC .)
  nibble_library(nibble "Runs 4-bit language models"
                 OBJECTS kernel-objects containers engine-objects json-reader file-names privacy yyjson
                 HEADERS engine.h litert.h REQUIRES ${modules} LINKS ${engine_dependencies_LDFLAGS})

  # It reaches libnibble through the public headers, and so has its own copies of a few small parts.
  set(hub_modules gnutls libcurl)
  pkg_check_modules(hub_dependencies REQUIRED IMPORTED_TARGET GLOBAL ${hub_modules})
  file(GLOB hub_sources CONFIGURE_DEPENDS hub/*.c)
  add_library(hub-objects OBJECT ${hub_sources})
  target_link_libraries(hub-objects PUBLIC json-reader PkgConfig::hub_dependencies Threads::Threads)
  nibble_library(nibble-hub "Downloads models for Nibble" OBJECTS hub-objects containers json-reader file-names yyjson
                 ON_TOP_OF nibble HEADERS hub.h REQUIRES ${hub_modules} LINKS ${hub_dependencies_LDFLAGS})
endif()
