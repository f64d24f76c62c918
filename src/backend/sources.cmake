file(GLOB backend_sources CONFIGURE_DEPENDS backend/*.c backend/cpu/*.c backend/reference/*.c)
target_sources(kernel-objects PRIVATE ${backend_sources})
target_link_libraries(kernel-objects PUBLIC ${CMAKE_DL_LIBS})

# Only a tier's own file is compiled for its instruction set, so one binary runs on any processor of its family.
function(nibble_cpu_tier source)
  target_sources(kernel-objects PRIVATE ${source})
  if(NIBBLE_SANITIZE) # UBSan slows these loops tenfold, so it checks them in the portable tier alone
    list(APPEND ARGN -O2 -fno-sanitize=undefined -fno-sanitize-address-use-after-scope -UNB_WITH_UBSAN)
  endif()
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw -mprefer-vector-width=512)
  nibble_cpu_tier(backend/cpu/x86/avx2.c ${avx2})
  nibble_cpu_tier(backend/cpu/x86/avx512.c ${avx512})
  nibble_cpu_tier(backend/cpu/x86/avx512vnni.c ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  nibble_cpu_tier(backend/cpu/arm/neon.c -march=armv8.2-a+dotprod)
endif()

if(CUDAToolkit_FOUND)
  file(GLOB cuda_sources CONFIGURE_DEPENDS backend/cuda/*.cu)
  target_sources(kernel-objects PRIVATE ${cuda_sources})
  target_compile_definitions(kernel-objects PRIVATE NB_WITH_CUDA)
  # No exceptions and no guarded statics: the libraries need no C++ runtime.
  set(cuda_options -Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics,-Wno-unused-function)
  if(NIBBLE_WERROR)
    list(APPEND cuda_options -Werror=all-warnings -Xcompiler=-Werror)
  endif()
  target_compile_options(kernel-objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
  target_link_libraries(kernel-objects PUBLIC CUDA::cudart_static)
endif()

if(NIBBLE_WEBGPU)
  include(backend/webgpu/sources.cmake)
endif()
