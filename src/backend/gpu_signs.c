/* A container sees all of its host's cards in /sys, and in /dev only those that it was given. */
#include "backend/gpu_signs.h"

#include "backend/nvidia.h"
#include "base/cgroup.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { AMD_VENDOR = 0x1002, INTEL_VENDOR = 0x8086, DISPLAY_CLASS = 3 };

static bool find(const char *folder, const char *pattern, glob_t *files) {
    char path[PATH_MAX];
    *files = (glob_t){0};
    return snprintf(path, sizeof path, "%s/%s", folder, pattern) < PATH_MAX &&
           glob(path, GLOB_BRACE | GLOB_NOSORT, NULL, files) == 0;
}

static bool exists(const char *folder, const char *pattern) {
    glob_t files;
    bool found = find(folder, pattern, &files);
    globfree(&files);
    return found;
}

static int64_t read_id(const char *folder, const char *name) {
    int64_t numbers[2] = {0};
    nb_read_file_numbers(folder, name, "", numbers);
    return numbers[0];
}

/* A virtual machine's display has a render node too, so the vendor decides. */
static unsigned render_node_signs(const char *root) {
    unsigned signs = 0;
    glob_t nodes;
    find(root, "dev/dri/renderD*", &nodes);
    for (size_t i = 0; i < nodes.gl_pathc; i++) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "sys/class/drm%s/device/vendor", strrchr(nodes.gl_pathv[i], '/'));
        int64_t vendor = read_id(root, name);
        if (vendor == NB_NVIDIA_VENDOR)
            signs |= NB_SIGN_OF_NVIDIA;
        else if (vendor == AMD_VENDOR || vendor == INTEL_VENDOR)
            signs |= NB_SIGN_OF_OTHER_GPU;
    }
    globfree(&nodes);
    return signs;
}

static bool has_nvidia_card_without_driver(const char *root) {
    bool found = false;
    glob_t devices;
    find(root, "sys/bus/pci/devices/*", &devices);
    for (size_t i = 0; i < devices.gl_pathc && !found; i++) {
        const char *device = devices.gl_pathv[i];
        found = read_id(device, "vendor") == NB_NVIDIA_VENDOR &&
                read_id(device, "class") >> 16 == DISPLAY_CLASS && !exists(device, "driver");
    }
    globfree(&devices);
    return found;
}

unsigned nb_gpu_signs(const char *root) {
    unsigned signs = render_node_signs(root);
    if (exists(root, "{dev/nvidia[0-9]*,usr/lib/wsl/lib/libcuda.so.1}") ||
        has_nvidia_card_without_driver(root))
        signs |= NB_SIGN_OF_NVIDIA;
    if (exists(root, "dev/{mali,kgsl}*"))
        signs |= NB_SIGN_OF_OTHER_GPU;
    if (signs & NB_SIGN_OF_NVIDIA && nb_nvidia_hides_all())
        signs ^= NB_SIGN_OF_NVIDIA;
    return signs;
}
