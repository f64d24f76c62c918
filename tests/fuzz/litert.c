/* A .tflite or .litertlm file, and a gather from each of its tables. */
#include "../c/uses.h"
#include "support.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static nb_device *device;
    expect(device || nb_device_open("cpu", 1, &device) == NB_OK, "a device");
    unpack(data, size);
    nb_litert *file;
    uint64_t digest = 0;
    if (!succeeded(nb_litert_open(in_folder("model.tflite"), &file)))
        return 0;
    expect(use_tables(file, device, &digest) == NB_OK, "that a table which is not refused can be gathered");
    expect(use_inspect(in_folder("model.tflite"), &digest) == NB_OK,
           "that a file which opens can be inspected");
    nb_litert_close(file);
    return 0;
}
