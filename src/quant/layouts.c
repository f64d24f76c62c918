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
    nb_scale_format format = nb_scale_format_of(layout);
    nb_codebook codebook = nb_codebook_of(layout);
    if (codebook != NB_CODEBOOK_NONE && (nb_code_bits(layout) != 4 || nb_has_minimums(layout)))
        return false;
    if ((codebook == NB_CODEBOOK_E2M1) != (format == NB_SCALE_E8M0))
        return false;
    if (format != NB_SCALE_F16 && nb_has_minimums(layout) != (format == NB_SCALE_U6))
        return false;
    return nb_weights_per_scale(layout) == NB_GROUP || (format == NB_SCALE_I8 && nb_has_half_scales(layout));
}

bool nb_layout_exists(nb_layout layout) {
    if (nb_holds_floats(layout))
        return true;
    return nb_layout_name(layout) && is_defined(layout);
}
