/* Keeps a new file from being open to anyone who cannot read what it is made from. The library and the
 * command each compile it in. */
#ifndef NB_PRIVACY_PRIVACY_H
#define NB_PRIVACY_PRIVACY_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

typedef struct nb_privacy {
    char folder[PATH_MAX]; /* the real path of the new file's folder, with a slash at its end */
    gid_t group;           /* that the new file has */
    mode_t mode;           /* the most that it may allow */
} nb_privacy;

/* For a file to be made at `path`. It starts with all that a data file can allow. Fails with errno set. */
bool nb_privacy_start(nb_privacy *privacy, const char *path);
/* Takes away whatever the file `source`, or a folder on the way to it, does not allow. */
void nb_privacy_limit(nb_privacy *privacy, const char *source);
/* The same for the way into a folder. */
void nb_privacy_limit_to_folder(nb_privacy *privacy, const char *folder);

#endif
