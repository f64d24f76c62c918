#include "hub/copies.h"

#include "hub/checkpoint.h"

static bool is_made_from(const nb_quantized_copy *copy, const char *folder) {
    return (copy->source && strcmp(copy->source, folder) == 0) ||
           (copy->lora && strcmp(copy->lora, folder) == 0);
}

static const char *real_snapshot(const hub_repository *repository) {
    return hub_real_path(repository->call, hub_snapshot_path(repository, ""));
}

static bool has_copy(const hub_repository *repository, hub_copies copies) {
    const char *folder = real_snapshot(repository);
    for (size_t i = 0; i < copies.count; i++)
        if (!copies.items[i].unfinished && is_made_from(&copies.items[i], folder))
            return true;
    return false;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static bool have_same_model(const hub_repository *a, const hub_repository *b) {
    hub_names files = hub_checkpoint_files(a);
    bool same = files.count == hub_checkpoint_files(b).count;
    for (size_t i = 0; same && i < files.count; i++)
        same = is_same_file(hub_snapshot_path(a, files.names[i]), hub_snapshot_path(b, files.names[i]));
    return same;
}

const char *hub_copied_snapshot(const hub_repository *repository, hub_copies copies) {
    hub_names commits = has_copy(repository, copies) ? (hub_names){0} : hub_commits(repository);
    hub_repository other = *repository;
    for (size_t i = 0; i < commits.count; i++)
        if (hub_copy_hash(commits.names[i], other.commit) && has_copy(&other, copies) &&
            have_same_model(repository, &other))
            return hub_snapshot_path(&other, "");
    return hub_snapshot_path(repository, "");
}

void hub_delete_outdated_copies(const hub_repository *repository, hub_copies copies) {
    hub_names commits = hub_commits(repository);
    hub_repository other = *repository;
    for (size_t i = 0; i < commits.count; i++) {
        if (!hub_copy_hash(commits.names[i], other.commit) || !has_copy(&other, copies) ||
            hub_refs_to(repository, other.commit).count || have_same_model(repository, &other))
            continue;
        const char *folder = real_snapshot(&other);
        for (size_t j = 0; j < copies.count; j++)
            if (!copies.items[j].unfinished && is_made_from(&copies.items[j], folder))
                hub_delete(repository->call, copies.items[j].path, &(uint64_t){0}); /* or it stays listed */
    }
}
