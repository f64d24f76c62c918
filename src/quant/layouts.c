#include "quant/layouts.h"

const char *nb_layout_name(nb_layout layout) {
    switch (layout) {
    case NB_LAYOUT_F32: return "F32";
    case NB_LAYOUT_F16: return "F16";
    case NB_LAYOUT_BF16: return "BF16";
#define NAME(row, ...)                                                                                       \
    case row: return &#row[sizeof "NB_LAYOUT"];
        NB_FOR_QUANTIZED_LAYOUTS(NAME)
#undef NAME
    }
    return NULL;
}

static bool is_defined(nb_layout layout) {
    nb_codebook codebook = nb_codebook_of(layout);
    uint32_t span = nb_weights_per_scale(layout);
    bool minimums = nb_has_minimums(layout);
    bool is_linear = codebook == NB_CODEBOOK_NONE;
    bool is_nonlinear = codebook == NB_CODEBOOK_NONLINEAR && nb_code_bits(layout) == 4 && !minimums;
    bool has_byte_span = span == NB_GROUP || nb_has_half_scales(layout);
    switch (nb_scale_format_of(layout)) {
    case NB_SCALE_NONE: break;
    case NB_SCALE_F16: return (is_linear || is_nonlinear) && span == NB_GROUP;
    case NB_SCALE_E8M0:
        return codebook == NB_CODEBOOK_E2M1 && nb_code_bits(layout) == 4 && !minimums && span == NB_GROUP;
    case NB_SCALE_U6: return is_linear && minimums && span == NB_GROUP;
    case NB_SCALE_I8: return (is_linear || is_nonlinear) && !minimums && has_byte_span;
    case NB_SCALE_ZERO: return is_linear && minimums && span >= NB_GROUP && NB_SUPER_BLOCK % span == 0;
    case NB_SCALE_U4: return is_linear && minimums && nb_has_half_scales(layout);
    case NB_SCALE_ODD: return nb_has_grid(layout) && !minimums && has_byte_span;
    }
    return false;
}

bool nb_layout_exists(nb_layout layout) {
    if (nb_holds_floats(layout))
        return true;
    return nb_layout_name(layout) && is_defined(layout);
}
