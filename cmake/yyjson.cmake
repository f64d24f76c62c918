# The target `yyjson`, built from the two source files of yyjson 0.10.0. Debian 12 and Ubuntu 22.04 have no package
# of it, so they come from the Python binding's wheel, which holds them. `pip install .` has that wheel already.
set(yyjson_wheel yyjson-4.0.6-cp311-cp311-manylinux_2_17_x86_64.manylinux2014_x86_64.whl)
set(yyjson_sha256 bf5675bf8d36f9f47914f8c65a48ad1f256c62e45bb4ec9339d805288534e953)

function(fetch_yyjson folder)
  message(STATUS "Fetching yyjson. To build with no network, set YYJSON_SOURCE_DIR to the folder of yyjson.c")
  execute_process(COMMAND python3 -m venv ${folder}/venv COMMAND_ERROR_IS_FATAL ANY)
  # Only C files are used, so one platform's wheel serves all.
  execute_process(COMMAND ${folder}/venv/bin/pip download --quiet --disable-pip-version-check --no-deps
                          --only-binary :all: --platform manylinux2014_x86_64 --python-version 3.11
                          --dest ${folder} yyjson==4.0.6 COMMAND_ERROR_IS_FATAL ANY)
  file(REMOVE_RECURSE ${folder}/venv)
  file(SHA256 ${folder}/${yyjson_wheel} sha256)
  if(NOT sha256 STREQUAL yyjson_sha256)
    message(FATAL_ERROR "${folder}/${yyjson_wheel} has the wrong checksum. Delete it and try again")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${folder}/${yyjson_wheel} DESTINATION ${folder} PATTERNS yyjson/yyjson.*)
endfunction()

set(YYJSON_SOURCE_DIR "" CACHE PATH "A folder with yyjson.c and yyjson.h, 0.10 or later; fetched if empty")
set(yyjson_folder ${YYJSON_SOURCE_DIR})
if(NOT yyjson_folder AND SKBUILD)
  find_path(yyjson_in_build_environment yyjson.c PATH_SUFFIXES yyjson NO_CACHE REQUIRED)
  set(yyjson_folder ${yyjson_in_build_environment})
elseif(NOT yyjson_folder)
  set(yyjson_folder ${PROJECT_BINARY_DIR}/fetched/yyjson)
  if(NOT EXISTS ${yyjson_folder}/yyjson.c)
    fetch_yyjson(${PROJECT_BINARY_DIR}/fetched)
  endif()
endif()

add_library(yyjson OBJECT ${yyjson_folder}/yyjson.c)
target_include_directories(yyjson SYSTEM PUBLIC ${yyjson_folder})
# An empty yyjson_api keeps its symbols hidden, so that a program may have a yyjson of its own.
target_compile_definitions(yyjson PUBLIC yyjson_api= YYJSON_DISABLE_UTILS=1)
target_compile_options(yyjson PRIVATE -w)
