#include "base/mapping.h"

#include "base/error.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static nb_status map_descriptor(int descriptor, const char *path, nb_mapping *mapping) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return NB_FAIL_SYSTEM("cannot read %s", path);
    if (!S_ISREG(facts.st_mode))
        return NB_FAIL(NB_ERROR_IO, "%s is not a regular file", path);
    if (facts.st_size == 0)
        return NB_OK;
    void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return NB_FAIL_SYSTEM("cannot map %s", path);
    *mapping = (nb_mapping){data, (size_t)facts.st_size};
    return NB_OK;
}

nb_status nb_mapping_open(const char *path, nb_mapping *mapping) {
    *mapping = (nb_mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang */
    if (descriptor < 0)
        return NB_FAIL_SYSTEM("cannot open %s", path);
    nb_status status = map_descriptor(descriptor, path, mapping);
    close(descriptor);
    return status;
}

void nb_mapping_close(nb_mapping *mapping) {
    if (mapping->data)
        munmap((void *)mapping->data, mapping->bytes);
    *mapping = (nb_mapping){0};
}

void nb_mapping_release(const nb_mapping *mapping, const void *start, size_t bytes) {
    size_t offset = (uintptr_t)start - (uintptr_t)mapping->data;
    if (offset >= mapping->bytes || bytes > mapping->bytes - offset)
        return;
    size_t slack = offset % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(mapping->data + offset - slack), bytes + slack, MADV_DONTNEED);
}
