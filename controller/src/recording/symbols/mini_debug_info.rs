//! Reads `.gnu_debugdata`, in which Fedora and RHEL keep the function symbols of a stripped file. The section
//! is an ELF file of its own, compressed with xz.

use std::io::Read;

use lzma_rust2::XzReader;
use object::{Object, ObjectSection};

pub const SECTION: &str = ".gnu_debugdata";

/// Symbol tables shrink to about a tenth, so a section that grows more than this is not one.
const MAX_RATIO: u64 = 200;
const MAX_BYTES: u64 = 512 << 20;
/// The decoder needs 65 MiB for `xz -9`.
const MAX_DECODER_KIB: u32 = 80 << 10;

/// Returns the bytes of the embedded file, if the module has one that can be decompressed.
pub fn extract(module: &object::File<'_>) -> Option<Vec<u8>> {
    let compressed = module.section_by_name(SECTION)?.data().ok()?;
    let max_bytes = (compressed.len() as u64).saturating_mul(MAX_RATIO).min(MAX_BYTES);
    let mut bytes = Vec::new();
    let decoder = XzReader::new_mem_limit(compressed, false, MAX_DECODER_KIB);
    decoder.take(max_bytes).read_to_end(&mut bytes).ok()?;
    ((bytes.len() as u64) < max_bytes).then_some(bytes)
}
