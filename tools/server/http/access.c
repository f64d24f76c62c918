#include "access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/random.h>

enum { MAX_KEY_FILE_BYTES = 1 << 20, MAX_KEYS = 1 << 16, LOOPBACK_NETWORK = 127 };

/* ---- Keys ---- */

static nb_text trimmed(nb_text text) {
    while (text.length && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    while (text.length && isspace((unsigned char)text.data[0]))
        text = (nb_text){text.data + 1, text.length - 1};
    return text;
}

/* HTTP drops the spaces around a header's value, so a key that kept its own could never be matched. */
outcome add_key(access_rules *rules, nb_text key) {
    key = trimmed(key);
    if (!key.length)
        return wrong_usage("the API key is empty");
    for (size_t i = 0; i < key.length; i++)
        if (iscntrl((unsigned char)key.data[i]))
            return wrong_usage("an API key holds a control character, which no client can send");
    if (rules->key_count == MAX_KEYS)
        return wrong_usage("there are more than %d API keys", MAX_KEYS);
    if (!rules->keys)
        rules->keys = allocated(calloc(MAX_KEYS, sizeof *rules->keys));
    if (take_digest(key, &rules->keys[rules->key_count++]))
        return DONE;
    fail("cannot compute SHA-256");
    return FAILED;
}

static outcome add_key_lines(access_rules *rules, const char *path, nb_text text) {
    const char *line = without_bom(text).data, *end = text.data + text.length;
    size_t keys_before = rules->key_count;
    outcome result = DONE;
    while (result == DONE && line < end) {
        const char *newline = memchr(line, '\n', (size_t)(end - line));
        const char *next = newline ? newline + 1 : end;
        nb_text key = trimmed((nb_text){line, (size_t)(next - line)});
        if (key.length && key.data[0] != '#')
            result = add_key(rules, key);
        line = next;
    }
    if (result == DONE && rules->key_count == keys_before)
        return wrong_usage("the key file %s is empty; write one API key a line", path);
    return result;
}

outcome add_key_file(access_rules *rules, const char *path) {
    char *bytes = allocated(malloc(MAX_KEY_FILE_BYTES + 1));
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(bytes, 1, MAX_KEY_FILE_BYTES + 1, file) : 0;
    outcome result = FAILED;
    if (!file || ferror(file))
        fail("cannot read the key file %s: %s", path, strerror(errno));
    else if (length > MAX_KEY_FILE_BYTES)
        fail("the key file %s is longer than %d MiB", path, MAX_KEY_FILE_BYTES >> 20);
    else
        result = add_key_lines(rules, path, (nb_text){bytes, length});
    if (file)
        fclose(file);
    free(bytes);
    return result;
}

bool make_key(access_rules *rules, char key[MADE_KEY_BYTES]) {
    unsigned char random[MADE_KEY_BYTES / 2];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return fail("cannot make an API key: %s", strerror(errno));
    for (size_t i = 0; i < sizeof random; i++)
        snprintf(key + 2 * i, 3, "%02x", random[i]);
    return add_key(rules, text_of(key)) == DONE;
}

const char *bearer_token(const char *authorization) {
    static const char scheme[] = "Bearer ";
    if (strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return "";
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}

bool allows_key(const access_rules *rules, const digest *key) {
    for (size_t i = 0; i < rules->key_count; i++)
        if (memcmp(key, &rules->keys[i], sizeof *key) == 0)
            return true;
    return rules->key_count == 0;
}

/* ---- Hosts ---- */

static bool is_loopback_v4(const void *address) {
    return *(const unsigned char *)address == LOOPBACK_NETWORK;
}

static bool is_loopback_v6(const struct in6_addr *address) {
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (IN6_IS_ADDR_V4MAPPED(address) && is_loopback_v4(&address->s6_addr[12]));
}

bool is_loopback(const struct sockaddr_storage *address) {
    if (address->ss_family == AF_INET6)
        return is_loopback_v6(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return address->ss_family == AF_INET && is_loopback_v4(&((const struct sockaddr_in *)address)->sin_addr);
}

/* The name in "name", "name.:port" or "[address]:port". Empty if the text has another form. */
static nb_text host_name(const char *host) {
    bool bracketed = host[0] == '[';
    nb_text name = {host + bracketed, strcspn(host + bracketed, bracketed ? "]" : ":/@,* \t")};
    const char *rest = name.data + name.length;
    if (bracketed && *rest++ != ']')
        return text_of("");
    if (*rest == ':')
        rest += 1 + strspn(rest + 1, "0123456789");
    if (name.length && name.data[name.length - 1] == '.')
        name.length--;
    return *rest ? text_of("") : name;
}

static bool is_same_name(nb_text a, nb_text b) {
    return a.length && a.length == b.length && strncasecmp(a.data, b.data, a.length) == 0;
}

static bool names_loopback(nb_text name) {
    char text[INET6_ADDRSTRLEN];
    if (name.length >= sizeof text)
        return false;
    snprintf(text, sizeof text, "%.*s", (int)name.length, name.data);
    struct in_addr v4;
    struct in6_addr v6;
    return strcasecmp(text, "localhost") == 0 ||
           (inet_pton(AF_INET, text, &v4) == 1 && is_loopback_v4(&v4)) ||
           (inet_pton(AF_INET6, text, &v6) == 1 && is_loopback_v6(&v6));
}

/* A web page can have its own name resolve to 127.0.0.1, and is then of the same origin as the server. Only
 * the Host header, which a browser always sends, gives it away. It cannot know a key. */
bool allows_host(const access_rules *rules, const char *host) {
    bool is_checked = !rules->key_count && (rules->on_loopback || rules->hosts.count);
    if (!is_checked || !*host)
        return true;
    nb_text name = host_name(host);
    for (size_t i = 0; i < rules->hosts.count; i++)
        if (is_same_name(name, host_name(rules->hosts.items[i])))
            return true;
    return names_loopback(name) || (rules->own_host && is_same_name(name, host_name(rules->own_host)));
}

/* ---- Web pages ---- */

/* A browser sends a plain POST from any page without asking first, and only hides the reply. */
bool allows_origin(const access_rules *rules, const char *origin) {
    const char *allowed = rules->cors_origin ? rules->cors_origin : "";
    return !*origin || strcmp(allowed, "*") == 0 || strcmp(allowed, origin) == 0;
}

outcome check_hosts_and_origin(const access_rules *rules) {
    for (size_t i = 0; i < rules->hosts.count; i++)
        if (!host_name(rules->hosts.items[i]).length)
            return wrong_usage("--allow-host takes one name, such as llm.example.com, not '%s'",
                               rules->hosts.items[i]);
    const char *origin = rules->cors_origin;
    if (origin && (!*origin || strpbrk(origin, " \t\r\n,") || origin[strlen(origin) - 1] == '/'))
        return wrong_usage("--cors takes one origin, such as http://localhost:3000, or *");
    return DONE;
}
