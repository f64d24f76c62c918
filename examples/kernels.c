/* Multiplies two Q4_K rows of width 40 by a vector, on the best device there is. */
#include <nibble/kernels.h>

#include <stdio.h>
#include <string.h>

enum { ROWS = 2, WIDTH = 40, ROW_BYTES = 16 + 32 }; /* a header, and the one chunk that 40 values use */

int main(void) {
    /* The block's scale is 1.0 in f16, and its first two groups have the scale 1: a weight is its code. */
    uint8_t rows[ROWS][ROW_BYTES] = {{0x00, 0x3c, 0, 0, 1, 1}, {0x00, 0x3c, 0, 0, 1, 1}};
    memset(rows[0] + 16, 0x11, 32);
    memset(rows[1] + 16, 0x33, 32);
    float x[WIDTH], y[ROWS];
    for (int k = 0; k < WIDTH; k++)
        x[k] = 0.5F;

    nb_weights weights = {.size = sizeof weights,
                          .type = NB_Q4_K,
                          .rows = ROWS,
                          .columns = WIDTH,
                          .data = nb_host(rows, sizeof rows),
                          .row_stride = ROW_BYTES};
    nb_product product = {
        .size = sizeof product, .count = 1, .input = nb_host(x, sizeof x), .output = nb_host(y, sizeof y)};
    nb_device *device = NULL;
    nb_matrix *matrix = NULL;
    bool done = nb_device_open("auto", 0, &device) == NB_OK &&
                nb_matrix_create(device, &weights, &matrix) == NB_OK &&
                nb_matmul(matrix, 1.0F, &product) == NB_OK;
    if (done)
        printf("%s: %.2f %.2f\n", nb_device_description(device), y[0], y[1]); /* 20.00 60.00 */
    else
        fprintf(stderr, "%s\n", nb_error_message());
    nb_matrix_free(matrix);
    nb_device_close(device);
    return done ? 0 : 1;
}
