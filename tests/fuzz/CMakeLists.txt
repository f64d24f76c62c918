# A project of its own, for clang: the portable CPU tier alone, under both sanitizers. scripts/fuzz.sh runs it.
cmake_minimum_required(VERSION 3.22)
project(nibble-fuzz LANGUAGES C)

get_filename_component(root ../.. ABSOLUTE)
find_package(PkgConfig REQUIRED)
pkg_check_modules(dependencies REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc libmicrohttpd gnutls)

set(CMAKE_C_STANDARD 11)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(-O1 -gline-tables-only -Wall -Wextra -Werror ${sanitizers})
add_link_options(${sanitizers})
# Only gcc defines the last of these.
add_compile_definitions(_GNU_SOURCE NB_VERSION="fuzz" NB_WITH_UBSAN __SANITIZE_ADDRESS__)
include_directories(${root}/include ${root}/src ${root}/tools)
link_libraries(PkgConfig::dependencies m)
include(${root}/cmake/yyjson.cmake)
link_libraries(yyjson)

# The arithmetic is checked, but its paths do not steer the search.
file(GLOB arithmetic CONFIGURE_DEPENDS ${root}/src/base/*.c ${root}/src/quant/*.c ${root}/src/backend/*.c
     ${root}/src/backend/cpu/*.c ${root}/src/backend/reference/*.c)
list(FILTER arithmetic EXCLUDE REGEX "/tiers\\.c$")
add_library(arithmetic OBJECT ${arithmetic} tier.c)
# The quantizers' searches see only blocks of a fixed size, and take minutes to compile with checks.
file(GLOB searches ${root}/src/quant/quantize_groups.c ${root}/src/quant/quantize_q*.c)
set_source_files_properties(${searches} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
add_executable(quantize quantize.c)

add_compile_options(-fsanitize=fuzzer-no-link)
file(GLOB_RECURSE parsers CONFIGURE_DEPENDS ${root}/src/format/*.c ${root}/src/text/*.c ${root}/src/model/*.c
     ${root}/src/grammar/*.c ${root}/src/engine/*.c ${root}/src/json/*.c ${root}/src/privacy/*.c ${root}/src/names/*.c)
add_library(parsers STATIC ${parsers} $<TARGET_OBJECTS:arithmetic>)
target_link_libraries(quantize parsers)

file(GLOB_RECURSE server CONFIGURE_DEPENDS ${root}/tools/server/*.c)
add_library(server STATIC ${server} ${root}/tools/common/options.c ${root}/tools/common/output.c
            ${root}/tools/common/nearest.c ${root}/tools/common/progress.c ${root}/tools/common/prompt.c
            ${root}/tools/common/text.c)
add_library(support OBJECT support.c)

foreach(name gguf safetensors lora settings litert tokenizer jinja calls regex schema requests table hub saved_chat)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} support server parsers)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer
                      LINKER:--wrap=nb_mapping_open,--wrap=nb_mapping_close,--wrap=nb_mapping_release)
endforeach()

file(GLOB table_readers CONFIGURE_DEPENDS ${root}/tools/tables/*.c)
list(FILTER table_readers EXCLUDE REGEX "/(job[a-z_]*|journal)\\.c$")
target_sources(table PRIVATE ${table_readers})
target_link_libraries(table csv)

target_sources(saved_chat PRIVATE ${root}/tools/cli/chat/files.c ${root}/tools/cli/chat/conversation.c)

set(hub_parsers advice.c call.c choose.c files.c header.c name.c)
list(TRANSFORM hub_parsers PREPEND ${root}/src/hub/)
target_sources(hub PRIVATE ${hub_parsers})
