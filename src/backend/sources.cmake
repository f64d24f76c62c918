file(GLOB backend_sources CONFIGURE_DEPENDS backend/*.c backend/cpu/*.c)
target_sources(kernel-objects PRIVATE ${backend_sources})

# Only a tier's own file is compiled for its instruction set, so one binary runs on any x86-64.
function(nibble_cpu_tier source)
  target_sources(kernel-objects PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw -mprefer-vector-width=512)
  nibble_cpu_tier(backend/cpu/x86/avx2.c ${avx2})
  nibble_cpu_tier(backend/cpu/x86/avx512.c ${avx512})
  nibble_cpu_tier(backend/cpu/x86/avx512vnni.c ${avx512} -mavx512vnni)
endif()
