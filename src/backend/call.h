/* One call on a device. It holds the lock, and stands device copies in for host memory where the back
 * end cannot reach that. */
#ifndef NB_BACKEND_CALL_H
#define NB_BACKEND_CALL_H

#include "backend/device.h"

enum { NB_CALL_TEMPORARIES = 8 };

typedef struct nb_call {
    nb_device *device;
    nb_memory temporaries[NB_CALL_TEMPORARIES];
    size_t temporary_count;
    nb_memory staged_output; /* copied to host_output when the call succeeds */
    void *host_output;
} nb_call;

/* Fails, with `name`, unless the memory holds `bytes` at that alignment. */
nb_status nb_check_memory(nb_memory memory, uint64_t bytes, size_t alignment, const char *name);

nb_call nb_call_begin(nb_device *device);
/* Returns `status`, or the failure of delivering the output. */
nb_status nb_call_end(nb_call *call, nb_status status);

/* Memory that outlives the call. */
nb_status nb_call_allocate(nb_call *call, uint64_t bytes, nb_memory *memory);
/* Zeroed memory that ends with the call. */
nb_status nb_call_scratch(nb_call *call, uint64_t bytes, void **address);
/* These give an address that the back end can use for the first `bytes` of `memory`. */
nb_status nb_call_input(nb_call *call, nb_memory memory, uint64_t bytes, const void **address);
nb_status nb_call_output(nb_call *call, nb_memory memory, uint64_t bytes, void **address);
/* Points rows in host memory at a device copy. With an order, only the chosen rows travel. */
nb_status nb_call_upload_rows(nb_call *call, nb_rows *rows);
/* Reads the first `bytes` of `memory` into host memory. */
nb_status nb_call_read(nb_call *call, nb_memory memory, uint64_t bytes, void *to);
nb_status nb_call_run(nb_call *call, const nb_op *op, const nb_step *step);

#endif
