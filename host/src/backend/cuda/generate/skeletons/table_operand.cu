// A table has `down` entries, `across` apart.

struct TableOperand : SmallTable {
    DEVICE TableOperand(const Strides& strides, const Window&)
        : SmallTable{(const float*)strides.address, strides.across, (u32)strides.down} {}
};
