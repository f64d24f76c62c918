/* A file for the chat's /read and /load. What loads must come back the same after /save. */
#include "cli/chat/files.h"
#include "support.h"

#include <stdlib.h>
#include <unistd.h>

static bool are_equal(nb_text a, nb_text b) {
    return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

static void expect_round_trip(const char *path, const conversation *talk) {
    conversation again = {.settings = talk->settings};
    expect(save_conversation(path, true, talk) && load_conversation(path, &again), "that a saved chat loads");
    expect(again.count == talk->count && are_equal(text_in(&again.system), text_in(&talk->system)),
           "the same system message, and as many others");
    for (size_t i = 0; i < talk->count; i++) {
        nb_message before = talk->messages[i], after = again.messages[i];
        expect(strcmp(before.role, after.role) == 0 && are_equal(before.content, after.content),
               "the same messages");
    }
    free_conversation(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unpack(data, 0); /* makes the folder */
    const char *path = in_folder("chat.json");
    FILE *file = fopen(path, "wb");
    expect(file && fwrite(data, 1, size, file) == size && fclose(file) == 0, "a scratch file");
    conversation talk = {.settings = &(chat_settings){.flags = &(prompt_flags){0}}};
    if (attach_file(path, &talk.attached))
        expect(is_utf8(talk.attached.data), "that only UTF-8 is attached");
    if (load_conversation(path, &talk))
        expect_round_trip(path, &talk);
    free_conversation(&talk);
    unlink(path);
    return 0;
}
