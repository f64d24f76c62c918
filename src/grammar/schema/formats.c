/* The values of "format", as regular expressions. Where parsers differ, each takes what they all accept. */
#include "grammar/schema/compiler.h"

/* RFC 3339, less the year 0 and leap seconds, which most parsers refuse. */
#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define LEAP_YEAR "([0-9]{2}" FOURTH "|" FOURTH "00)"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|" LEAP_YEAR "-02-29)"
#define MINUTE "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME MINUTE ":[0-5][0-9](\\.[0-9]{1,9})?([Zz]|[+-]" MINUTE ")"
#define SOME "[0-9]{1,6}" /* so that the sum fits the types that parsers have for it */
#define SECONDS "[0-9]{1,8}S"
#define HOURS "T(" SOME "H(" SOME "M(" SECONDS ")?)?|" SOME "M(" SECONDS ")?|" SECONDS ")"
#define DAYS "(" SOME "Y(" SOME "M(" SOME "D)?)?|" SOME "M(" SOME "D)?|" SOME "D)"

#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define HOSTNAME LABEL "(\\." LABEL ")*"
#define WORD "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL WORD "(\\." WORD ")*@" HOSTNAME

/* RFC 3986. `more` is what RFC 3987 adds to the unreserved characters. */
#define HEX "[0-9A-Fa-f]"
#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(count) "(" GROUP ":){" count "}"
#define GAP_AFTER(most) "(" GROUPS("0," most) GROUP ")?::"
#define IPV6                                                                                                 \
    "((" GROUPS("6") "|::" GROUPS("5") "|" GAP_AFTER("0") GROUPS("4") "|" GAP_AFTER("1")                     \
        GROUPS("3") "|" GAP_AFTER("2") GROUPS("2") "|" GAP_AFTER("3")                                        \
            GROUPS("1") "|" GAP_AFTER("4") ")(" GROUP ":" GROUP "|" IPV4 ")|" GAP_AFTER("5") GROUP           \
        "|" GAP_AFTER("6") ")"
#define PLAIN(more) "([A-Za-z0-9._~!$&'()*+,;=" more "-]|%" HEX "{2})"
#define SCHEME "[A-Za-z][A-Za-z0-9+.-]{0,39}:" /* bounded, or a small model may never leave it */
#define AUTHORITY(more) "//(" PLAIN(":" more) "*@)?(\\[" IPV6 "\\]|" PLAIN(more) "*)(:[0-9]{0,5})?"
#define SEGMENTS(more) "(/" PLAIN(":@/" more) "*)?"
#define ROOTED(more) AUTHORITY(more) SEGMENTS(more) "|/(" PLAIN(":@" more) PLAIN(":@/" more) "*)?"
#define ROOTLESS(more) PLAIN(":@" more) PLAIN(":@/" more) "*"
#define QUERY(more) "(\\?" PLAIN(":@/?" more) "*)?(#" PLAIN(":@/?" more) "*)?"
#define URI(more) SCHEME "(" ROOTED(more) "|" ROOTLESS(more) ")?" QUERY(more)
#define URI_REFERENCE(more)                                                                                  \
    "((" SCHEME ")?(" ROOTED(more) ")?|" SCHEME ROOTLESS(more) "|" PLAIN("@" more) "+" SEGMENTS(             \
        more) ")" QUERY(more)
#define NOT_ASCII "\\u00a0-\\ud7ff\\uf900-\\ufdcf\\ufdf0-\\uffef"

#define VARIABLE "[A-Za-z0-9_]+(\\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,2}|\\*)?"
#define POINTER "(/([^~]|~[01])*)?"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define BASE64(digit) "(" digit "{4})*(" digit "{2}==|" digit "{3}=)?"
#define IPV4_INTERFACE IPV4 "(/([12]?[0-9]|3[0-2]))?"
#define IPV6_INTERFACE IPV6 "(/([1-9]?[0-9]|1[01][0-9]|12[0-8]))?"

/* Valid regular expressions are no regular language. These have groups two deep, and simple ranges. */
#define ESCAPE "\\\\[dDsSwWnrt.*+?^$|(){}\\[\\]\\\\/-]"
#define CLASS "\\[\\^?([^\\[\\]\\\\^&~|-]|" ESCAPE "|a-[fz]|A-[FZ]|[01]-9)+-?\\]"
#define REPEAT "([*+?]\\??|\\{[0-9]{1,2},?\\}|\\{([01],[1-9]|2,[2-9]|3,[3-9]|[0-9],[1-9][0-9]{1,2})\\})?"
#define REGEX(group) "([|^$]|([^\\\\|^$*+?(){}\\[\\]]|" ESCAPE "|" CLASS group ")" REPEAT ")*"
#define GROUP_OF(inside) "|\\((\\?:)?" inside "\\)"

static const struct {
    const char *name, *pattern;
    uint32_t max_length;
    const char *hint; /* where checkers are known to take much more than `pattern` */
} formats[] = {
    {"date", DATE, 0, NULL},
    {"time", TIME, 0, NULL},
    {"date-time", DATE "[Tt]" TIME, 0, NULL},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" SOME "W)", 0, NULL},
    {"email", EMAIL, 0, "@"},
    {"idn-email", EMAIL, 0, "@"},
    {"hostname", HOSTNAME, 253, NULL},
    {"idn-hostname", "[a-z0-9](-?[a-z0-9]){0,31}(\\.[a-z0-9](-?[a-z0-9]){0,31})*", 253, NULL},
    {"ipv4", IPV4, 0, NULL},
    {"ipv6", IPV6, 0, NULL},
    {"uri", URI(""), 0, NULL},
    {"uri-reference", URI_REFERENCE(""), 0, NULL},
    {"iri", URI(NOT_ASCII), 0, NULL},
    {"iri-reference", URI_REFERENCE(NOT_ASCII), 0, NULL},
    {"uri-template", "([!#$&(-;=?-\\[\\]_a-z~]|%" HEX "{2}|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*", 0,
     NULL},
    {"json-pointer", POINTER, 0, NULL},
    {"relative-json-pointer", "(0|[1-9]{1,9}0?)(#|" POINTER ")", 0, NULL},
    {"regex", REGEX(GROUP_OF(REGEX(GROUP_OF(REGEX(""))))), 0, NULL},
    {"uuid", UUID(HEX, HEX), 0, "^[\\s\\S]{8}-[\\s\\S]{27}"},
    /* Pydantic's */
    {"uuid1", UUID("1", "[89ABab]"), 0, NULL},
    {"uuid3", UUID("3", "[89ABab]"), 0, NULL},
    {"uuid4", UUID("4", "[89ABab]"), 0, NULL},
    {"uuid5", UUID("5", "[89ABab]"), 0, NULL},
    {"uuid7", UUID("7", "[89ABab]"), 0, NULL},
    {"ipvanyaddress", IPV4 "|" IPV6, 0, NULL},
    {"ipv4interface", IPV4_INTERFACE, 0, NULL},
    {"ipv6interface", IPV6_INTERFACE, 0, NULL},
    {"ipvanyinterface", IPV4_INTERFACE "|" IPV6_INTERFACE, 0, NULL},
    {"base64", BASE64("[A-Za-z0-9+/]"), 0, NULL},
    {"base64url", BASE64("[A-Za-z0-9_-]"), 0, NULL},
};

nb_formula *nb_schema_format(nb_compiler *c, yyjson_val *name) {
    for (size_t i = 0; i < NB_COUNT(formats); i++) {
        if (!yyjson_equals_str(name, formats[i].name))
            continue;
        nb_formula *atom =
            nb_formula_new(c, (nb_formula){.kind = NB_PATTERN,
                                           .types = NB_TYPE_STRING,
                                           .source = name,
                                           .pattern = {formats[i].pattern, strlen(formats[i].pattern)},
                                           .hint = formats[i].hint,
                                           .is_format = true});
        if (!formats[i].max_length)
            return atom;
        return NB_FORMULA(c, NB_ALL, atom, nb_formula_bound(c, NB_TYPE_STRING, formats[i].max_length, true));
    }
    return c->anything;
}
