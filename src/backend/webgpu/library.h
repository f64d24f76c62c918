/* wgpu-native, loaded at run time: nb_wgpu.QueueSubmit is its wgpuQueueSubmit. */
#ifndef NB_BACKEND_WEBGPU_LIBRARY_H
#define NB_BACKEND_WEBGPU_LIBRARY_H

#include "nibble/kernels.h"

#include <wgpu.h>

/* clang-format off */
#define NB_WGPU_FUNCTIONS(F)                                                                                 \
    F(AdapterGetInfo) F(AdapterGetLimits) F(AdapterHasFeature) F(AdapterInfoFreeMembers) F(AdapterRelease)   \
    F(AdapterRequestDevice) F(BindGroupLayoutRelease) F(BindGroupRelease) F(BufferGetConstMappedRange)       \
    F(BufferMapAsync) F(BufferRelease) F(BufferUnmap) F(CommandBufferRelease)                                \
    F(CommandEncoderBeginComputePass) F(CommandEncoderCopyBufferToBuffer) F(CommandEncoderFinish)            \
    F(CommandEncoderRelease) F(ComputePassEncoderDispatchWorkgroups) F(ComputePassEncoderEnd)                \
    F(ComputePassEncoderRelease) F(ComputePassEncoderSetBindGroup) F(ComputePassEncoderSetPipeline)          \
    F(ComputePipelineRelease) F(CreateInstance) F(DeviceCreateBindGroup) F(DeviceCreateBindGroupLayout)      \
    F(DeviceCreateBuffer) F(DeviceCreateCommandEncoder) F(DeviceCreateComputePipeline)                       \
    F(DeviceCreatePipelineLayout) F(DeviceCreateShaderModule) F(DeviceGetQueue) F(DevicePoll)                \
    F(DeviceRelease) F(GetVersion) F(InstanceEnumerateAdapters) F(PipelineLayoutRelease) F(QueueRelease)     \
    F(QueueSubmit) F(QueueWriteBuffer) F(ShaderModuleRelease)
/* clang-format on */

typedef struct nb_wgpu_functions {
#define NB_WGPU_MEMBER(name) __typeof__(wgpu##name) *(name);
    NB_WGPU_FUNCTIONS(NB_WGPU_MEMBER)
} nb_wgpu_functions;

extern nb_wgpu_functions nb_wgpu;

/* Fills nb_wgpu. The library and its one instance stay for the life of the process. */
nb_status nb_wgpu_load(WGPUInstance *instance);

#endif
