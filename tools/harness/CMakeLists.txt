add_library(harness OBJECT data.c run.c)
target_include_directories(harness PUBLIC . ${PROJECT_SOURCE_DIR}/include)
