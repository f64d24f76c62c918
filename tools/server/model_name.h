#ifndef NIBBLE_SERVER_MODEL_NAME_H
#define NIBBLE_SERVER_MODEL_NAME_H

/* What clients are told of the command's MODEL: a hub name as it is, and of a path only the last part, since
 * the rest tells of the machine and its users. From malloc. */
char *public_model_name(const char *model);

#endif
