#ifndef NB_BACKEND_GPU_SIGNS_H
#define NB_BACKEND_GPU_SIGNS_H

/* A set of these. */
enum { NB_SIGN_OF_NVIDIA = 1, NB_SIGN_OF_OTHER_GPU = 2 };

/* The GPUs that this process should be able to use, by the files under `root` ("" for the machine's own). No
 * working driver is needed. */
unsigned nb_gpu_signs(const char *root);

#endif
