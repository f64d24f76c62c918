/* The few structures of Vulkan 1.1 that are needed are declared here, so that building needs no SDK. wgpu
 * does not give out its instance, so this has one of its own, which stays for the life of the process. */
#include "backend/webgpu/vulkan.h"

#include "base/numbers.h"

#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

enum { VERSION_1_1 = 1 << 22 | 1 << 12, DEVICE_LOCAL = 1 };
enum { NAME_BYTES = 256, MAX_TYPES = 32, MAX_HEAPS = 16, MAX_CARDS = 256 };
enum { /* VkStructureType */
       APPLICATION_INFO = 0,
       INSTANCE_CREATE_INFO = 1,
       PROPERTIES_2 = 1000059001,
       MEMORY_PROPERTIES_2 = 1000059006,
       ID_PROPERTIES = 1000071004,
       MEMORY_BUDGET_PROPERTIES = 1000237000,
};

typedef struct chain {
    uint32_t type;
    void *next;
} chain;

typedef struct application_info {
    chain chain;
    const char *name;
    uint32_t version;
    const char *engine_name;
    uint32_t engine_version, api_version;
} application_info;

typedef struct instance_create_info {
    chain chain;
    uint32_t flags;
    const application_info *application;
    uint32_t layer_count;
    const char *const *layers;
    uint32_t extension_count;
    const char *const *extensions;
} instance_create_info;

typedef struct properties_2 {
    chain chain;
    uint32_t api_version, driver_version, vendor_id, device_id, type;
    char name[NAME_BYTES];
    uint8_t limits_and_others[548];
} properties_2;
static_assert(sizeof(properties_2) == sizeof(chain) + 824, "VkPhysicalDeviceProperties2");

typedef struct id_properties {
    chain chain;
    uint8_t device_uuid[NB_UUID_BYTES], driver_uuid[NB_UUID_BYTES], luid[8];
    uint32_t node_mask, has_luid;
} id_properties;

typedef struct memory_properties_2 {
    chain chain;
    uint32_t type_count;
    struct {
        uint32_t flags, heap;
    } types[MAX_TYPES];
    uint32_t heap_count;
    struct {
        uint64_t size;
        uint32_t flags;
    } heaps[MAX_HEAPS];
} memory_properties_2;

typedef struct memory_budget_properties {
    chain chain;
    uint64_t budgets[MAX_HEAPS], usages[MAX_HEAPS];
} memory_budget_properties;

typedef struct extension_properties {
    char name[NAME_BYTES];
    uint32_t version;
} extension_properties;

/* A result below 0 is a failure. */
static struct {
    int (*list_extensions)(void *card, const char *layer, uint32_t *count, extension_properties *extensions);
    void (*get_properties)(void *card, properties_2 *properties);
    void (*get_memory)(void *card, memory_properties_2 *memory);
    void *instance, *cards[MAX_CARDS];
    uint32_t card_count;
} vulkan;

static void list_cards(void) {
    void *loader = dlopen("libvulkan.so.1", RTLD_NOW);
    if (!loader)
        return;
    int (*create)(const instance_create_info *, const void *allocator, void **instance) =
        dlsym(loader, "vkCreateInstance");
    int (*list)(void *instance, uint32_t *count, void **cards) = dlsym(loader, "vkEnumeratePhysicalDevices");
    vulkan.list_extensions = dlsym(loader, "vkEnumerateDeviceExtensionProperties");
    vulkan.get_properties = dlsym(loader, "vkGetPhysicalDeviceProperties2");
    vulkan.get_memory = dlsym(loader, "vkGetPhysicalDeviceMemoryProperties2");
    if (!create || !list || !vulkan.list_extensions || !vulkan.get_properties || !vulkan.get_memory)
        return;
    application_info application = {{APPLICATION_INFO, NULL}, .api_version = VERSION_1_1};
    instance_create_info info = {{INSTANCE_CREATE_INFO, NULL}, .application = &application};
    uint32_t count = MAX_CARDS;
    if (create(&info, NULL, &vulkan.instance) >= 0 && list(vulkan.instance, &count, vulkan.cards) >= 0)
        vulkan.card_count = count;
}

/* The physical device, or NULL. */
static void *find(const nb_vulkan_name *card, id_properties *ids) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_cards);
    for (uint32_t i = 0, twins = 0; i < vulkan.card_count; i++) {
        properties_2 found = {.chain = {PROPERTIES_2, ids}};
        vulkan.get_properties(vulkan.cards[i], &found);
        nb_vulkan_name other = {.vendor_id = found.vendor_id, .device_id = found.device_id};
        memcpy(other.name, found.name, sizeof other.name);
        if (nb_vulkan_are_twins(&other, card) && twins++ == card->earlier_twins)
            return vulkan.cards[i];
    }
    return NULL;
}

bool nb_vulkan_uuid(const nb_vulkan_name *card, uint8_t uuid[NB_UUID_BYTES]) {
    id_properties ids = {.chain = {ID_PROPERTIES, NULL}};
    bool found = find(card, &ids);
    memcpy(uuid, ids.device_uuid, NB_UUID_BYTES);
    return found;
}

static bool has_budgets(void *card) {
    uint32_t count = 0;
    vulkan.list_extensions(card, NULL, &count, NULL);
    extension_properties *extensions = calloc(count + 1, sizeof *extensions);
    bool found = false;
    if (extensions && vulkan.list_extensions(card, NULL, &count, extensions) >= 0)
        for (uint32_t i = 0; i < count; i++)
            found |= strcmp(extensions[i].name, "VK_EXT_memory_budget") == 0;
    free(extensions);
    return found;
}

uint64_t nb_vulkan_free_bytes(const nb_vulkan_name *card, uint64_t allocated) {
    void *physical = find(card, NULL);
    if (!physical)
        return UINT64_MAX;
    memory_budget_properties budget = {.chain = {MEMORY_BUDGET_PROPERTIES, NULL}};
    memory_properties_2 memory = {.chain = {MEMORY_PROPERTIES_2, has_budgets(physical) ? &budget : NULL}};
    vulkan.get_memory(physical, &memory);
    /* The largest, as a small one is the window through which the host writes. */
    uint64_t size = 0, limit = UINT64_MAX, used = 0;
    for (uint32_t i = 0; i < memory.heap_count; i++) {
        if (!(memory.heaps[i].flags & DEVICE_LOCAL) || memory.heaps[i].size <= size)
            continue;
        size = memory.heaps[i].size;
        limit = memory.chain.next ? budget.budgets[i] : size;
        used = memory.chain.next ? budget.usages[i] : allocated;
    }
    return limit - NB_MIN(used, limit);
}
