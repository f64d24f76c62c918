/* Chooses among NVIDIA's cards, and says why one cannot be used. */
#ifndef NB_BACKEND_CUDA_CARDS_CUH
#define NB_BACKEND_CUDA_CARDS_CUH

#include "backend/cuda/cuda.cuh"

/* The variant that "auto" asks for. */
#define NB_CUDA_BEST "best"

/* nb_cuda_check while a card is being opened: the message has the way out. */
nb_status nb_cuda_check_start(cudaError_t error);

typedef nb_status nb_cuda_opener(int ordinal, const cudaDeviceProp *card, void **state, char *description);
/* Calls `open` on the card that the variant names, or on each from the best down until one works. */
nb_status nb_cuda_open_card(const char *variant, nb_cuda_opener *open, void **state, char *description);

#endif
