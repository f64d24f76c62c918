/* The hub names a large file by its SHA-256, and any other as git does: by the SHA-1 or SHA-256 of
 * "blob SIZE", a NUL and the contents. */
#include "base/progress.h"
#include "hub/fetch.h"

#include <fcntl.h>
#include <gnutls/crypto.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

enum { BLOCK_BYTES = 1 << 20 };

static const struct hash_kind {
    gnutls_digest_algorithm_t algorithm;
    size_t digits;
    bool as_git;
} kinds[] = {{GNUTLS_DIG_SHA256, 64, false}, {GNUTLS_DIG_SHA256, 64, true}, {GNUTLS_DIG_SHA1, 40, true}};

static nb_status add_blocks(hub_call *call, gnutls_hash_hd_t hash, const hub_file *file, int descriptor,
                            char *block) {
    for (uint64_t done = 0;;) {
        ssize_t bytes = read(descriptor, block, BLOCK_BYTES);
        if (bytes <= 0)
            return bytes ? NB_FAIL_SYSTEM("cannot read the download of %s", file->name) : NB_OK;
        gnutls_hash(hash, block, (size_t)bytes);
        done += (uint64_t)bytes;
        NB_TRY(nb_report(call->options.progress, "checking", done, file->bytes));
    }
}

static nb_status add_contents(hub_call *call, gnutls_hash_hd_t hash, const hub_file *file, const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return NB_FAIL_SYSTEM("cannot read %s", path);
    char *block = malloc(BLOCK_BYTES);
    nb_status status = block ? add_blocks(call, hash, file, descriptor, block) : NB_FAIL_MEMORY();
    free(block);
    close(descriptor);
    return status;
}

static nb_status compare(hub_call *call, const struct hash_kind *kind, const hub_file *file, const char *path,
                         bool *same) {
    gnutls_hash_hd_t hash;
    int error = gnutls_hash_init(&hash, kind->algorithm);
    if (error)
        return NB_FAIL(NB_ERROR_IO, "cannot check %s: %s", path, gnutls_strerror(error));
    char prefix[32];
    int length = snprintf(prefix, sizeof prefix, "blob %" PRIu64, file->bytes);
    if (kind->as_git)
        gnutls_hash(hash, prefix, (size_t)length + 1);
    nb_status status = add_contents(call, hash, file, path);
    unsigned char digest[HUB_HASH_BYTES / 2];
    gnutls_hash_deinit(hash, digest);
    char digits[HUB_HASH_BYTES];
    *same = gnutls_hex_encode(&(gnutls_datum_t){digest, kind->digits / 2}, digits,
                              &(size_t){sizeof digits}) == 0 &&
            strcasecmp(digits, file->blob) == 0;
    return status;
}

nb_status hub_verify(const hub_repository *repository, const hub_file *file, const char *path) {
    bool same = true; /* a mirror's tag may be no hash that we know */
    for (size_t i = 0; i < NB_COUNT(kinds); i++) {
        if (strlen(file->blob) != kinds[i].digits)
            continue;
        NB_TRY(compare(repository->call, &kinds[i], file, path, &same));
        if (same)
            break;
    }
    if (same)
        return NB_OK;
    unlink(path);
    return NB_FAIL(NB_ERROR_FORMAT, "%s of %s does not match its checksum, and was not kept; try again",
                   file->name, repository->name.id);
}
