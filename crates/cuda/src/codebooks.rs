//! The codebooks of the quantised formats as C++, so that the kernels have the host's values to the bit.

use quant::Codebook;

/// A file of kernels that has this text needs the source below.
pub(crate) const USE: &str = "code_value(";

/// Defines `code_value(codebook, code)`, where `codebook` is a discriminant of [`Codebook`].
pub(crate) fn source() -> String {
    let row = |codebook: Codebook| {
        let words: Vec<String> =
            codebook.values().iter().map(|value| format!("{:#x}", value.to_bits())).collect();
        format!("{{{}}}", words.join(","))
    };
    format!(
        "__device__ const u32 CODEBOOKS[][256] = {{{}}};\n\
         constexpr int DYNAMIC = {}, UNSIGNED_DYNAMIC = {};\n\
         INLINE float code_value(int codebook, u32 code) {{ return __uint_as_float(CODEBOOKS[codebook][code]); }}\n",
        Codebook::ALL.map(row).join(",\n"),
        Codebook::Dynamic as usize,
        Codebook::UnsignedDynamic as usize,
    )
}
