"""What it takes to turn random bytes into blocks of weights. The tests use it too."""

# Where a block keeps its f16 scale, and the multiple of it that, as the next f16, centres the values.
SCALES = {
    "Q4_0": (0, None),
    "Q4_1": (0, -7.5),
    "Q5_0": (0, None),
    "Q5_1": (0, -15.5),
    "Q8_0": (0, None),
    "Q3_K": (108, None),
    "Q4_K": (0, 7.5),
    "Q5_K": (0, 15.5),
    "Q6_K": (208, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
    "Q2_K": (80, 1.5),
    "IQ2_XXS": (0, None),
    "IQ2_XS": (0, None),
    "IQ2_S": (0, None),
    "IQ3_XXS": (0, None),
    "IQ3_S": (0, None),
}
