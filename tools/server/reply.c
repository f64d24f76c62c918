#include "exchange.h"

#include "common/common.h"

#include <stdlib.h>

yyjson_mut_val *begin_reply(exchange *request) {
    yyjson_alc allocator = json_allocator(request);
    request->reply = yyjson_mut_doc_new(&allocator);
    yyjson_mut_val *root = yyjson_mut_obj(request->reply);
    yyjson_mut_doc_set_root(request->reply, root);
    return root;
}

yyjson_mut_val *json_of_float(yyjson_mut_doc *json, float value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.9g", (double)value);
    return yyjson_mut_real(json, strtod(digits, NULL));
}

yyjson_mut_val *string_or_null(yyjson_mut_doc *json, const char *string) {
    return string && *string ? yyjson_mut_str(json, string) : yyjson_mut_null(json);
}

void add_text(yyjson_mut_doc *json, yyjson_mut_val *object, const char *key, nb_text text) {
    yyjson_mut_obj_add_strn(json, object, key, text.length ? text.data : "", text.length);
}

nb_text finish_reply(exchange *request) {
    if (!request->reply)
        refuse_for_memory(request);
    nb_text text = {0};
    if (!is_refused(request)) {
        yyjson_alc allocator = json_allocator(request);
        yyjson_write_err error;
        text.data = yyjson_mut_write_opts(request->reply, YYJSON_WRITE_INF_AND_NAN_AS_NULL, &allocator,
                                          &text.length, &error);
        if (!text.data)
            refuse(request, MHD_HTTP_INTERNAL_SERVER_ERROR, NULL, "cannot write the reply: %s", error.msg);
    }
    yyjson_mut_doc_free(request->reply);
    request->reply = NULL;
    return text;
}

void send_event(exchange *request, const char *name) {
    nb_text data = finish_reply(request);
    if (!data.data)
        return;
    char head[EVENT_HEAD_BYTES];
    growing_text *to = &request->text;
    size_t before = to->length;
    if (!append_text(request, to, write_event_head(name, head)) || !append_text(request, to, data) ||
        !append_text(request, to, text_of("\n\n")))
        to->length = before; /* the error must not follow half an event */
    deallocate(request, (void *)data.data);
}

yyjson_mut_val *begin_typed_event(exchange *request, const char *type) {
    yyjson_mut_val *root = begin_reply(request);
    yyjson_mut_obj_add_str(request->reply, root, "type", type);
    return root;
}

void send_typed_event(exchange *request) {
    yyjson_mut_val *type = yyjson_mut_obj_get(yyjson_mut_doc_get_root(request->reply), "type");
    send_event(request, yyjson_mut_get_str(type));
}

nb_text write_event_head(const char *name, char head[EVENT_HEAD_BYTES]) {
    if (!name)
        return text_of("data: ");
    snprintf(head, EVENT_HEAD_BYTES, "event: %s\ndata: ", name);
    return text_of(head);
}
