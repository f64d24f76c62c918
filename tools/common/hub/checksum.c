/* The hub names a large file by its SHA-256, and any other as git does: by the SHA-1 or SHA-256 of
 * "blob SIZE", a NUL and the contents. */
#include "parts.h"

#include <errno.h>
#include <gnutls/crypto.h>
#include <string.h>
#include <unistd.h>

static const struct hash_kind {
    gnutls_digest_algorithm_t algorithm;
    size_t digits;
    bool as_git;
} kinds[] = {{GNUTLS_DIG_SHA256, 64, false}, {GNUTLS_DIG_SHA256, 64, true}, {GNUTLS_DIG_SHA1, 40, true}};

static bool add_contents(gnutls_hash_hd_t hash, const hub_file *file, const char *path) {
    FILE *contents = fopen(path, "re");
    char block[1 << 16];
    uint64_t done = 0;
    for (size_t bytes; contents && (bytes = fread(block, 1, sizeof block, contents));) {
        gnutls_hash(hash, block, bytes);
        show_progress("checking", done += bytes, file->bytes);
    }
    bool read_all = (contents && !ferror(contents)) || fail("cannot read %s: %s", path, strerror(errno));
    if (contents)
        fclose(contents);
    return read_all;
}

static bool compare(const struct hash_kind *kind, const hub_file *file, const char *path, bool *same) {
    gnutls_hash_hd_t hash;
    int error = gnutls_hash_init(&hash, kind->algorithm);
    if (error)
        return fail("cannot check %s: %s", path, gnutls_strerror(error));
    const char *prefix = hub_text("blob %llu", (unsigned long long)file->bytes);
    if (kind->as_git)
        gnutls_hash(hash, prefix, strlen(prefix) + 1);
    bool done = add_contents(hash, file, path);
    unsigned char digest[HASH_BYTES / 2];
    gnutls_hash_deinit(hash, digest);
    char digits[HASH_BYTES];
    *same = gnutls_hex_encode(&(gnutls_datum_t){digest, kind->digits / 2}, digits,
                              &(size_t){sizeof digits}) == 0 &&
            strcasecmp(digits, file->blob) == 0;
    return done;
}

bool hub_verify(const hub_repository *repository, const hub_file *file, const char *path) {
    bool same = true; /* a mirror's tag may be no hash that we know */
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (strlen(file->blob) != kinds[i].digits)
            continue;
        if (!compare(&kinds[i], file, path, &same))
            return false;
        if (same)
            break;
    }
    if (!same)
        unlink(path);
    return same || fail("%s of %s does not match its checksum, and was not kept; try again", file->name,
                        repository->id);
}
