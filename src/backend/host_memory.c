#include "backend/host_memory.h"

#include "backend/backend.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

/* From here on memory is mapped: it costs nothing until touched, and reads far faster on huge pages. */
enum { HUGE_PAGE_BYTES = 2 << 20 };

nb_status nb_host_allocate(void *state, uint64_t bytes, void **memory) {
    (void)state;
    if (bytes < HUGE_PAGE_BYTES) {
        if (posix_memalign(memory, NB_DEVICE_ALIGNMENT, bytes) != 0)
            return NB_FAIL_MEMORY();
        memset(*memory, 0, bytes);
        return NB_OK;
    }
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NB_FAIL(NB_ERROR_MEMORY, "out of memory for %" PRIu64 " MB", bytes / 1000000);
    madvise(mapped, bytes, MADV_HUGEPAGE);
    *memory = mapped;
    return NB_OK;
}

void nb_host_free(void *state, void *memory, uint64_t bytes) {
    (void)state;
    if (bytes < HUGE_PAGE_BYTES)
        free(memory);
    else
        munmap(memory, bytes);
}

nb_status nb_host_wait(void *state) {
    (void)state;
    return NB_OK;
}
