//! The contents of an ELF section, compressed or not. No size that the file claims is trusted.

use std::io::Read;
use std::ops::{Deref, Range};
use std::sync::Arc;

use object::{CompressionFormat, Object, ObjectSection};

use super::budget::Lease;
use super::image::Image;

/// Any section may inflate to this size. A larger result is only allowed up to [`MAX_RATIO`] times
/// the compressed size. Real debug information compresses to about a quarter.
const ALWAYS_INFLATED_BYTES: u64 = 64 << 20;
const MAX_RATIO: u64 = 64;
const MAX_INFLATED_BYTES: u64 = 4 << 30;

pub enum Section {
    InFile(Arc<Image>, Range<usize>),
    Owned { bytes: Vec<u8>, _lease: Lease },
}

impl Default for Section {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<u8>> for Section {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Owned { bytes, _lease: Lease::default() }
    }
}

impl Section {
    /// `None` if the section is missing, empty or damaged, or if inflating it would exceed the
    /// budget of the file's owner.
    pub fn read(image: &Arc<Image>, name: &str) -> Option<Self> {
        let location = find(&image.elf()?, name)?.compressed_file_range().ok()?;
        let start = usize::try_from(location.offset).ok()?;
        let range = start..start.checked_add(location.compressed_size.try_into().ok()?)?;
        let bytes = image.bytes().get(range.clone()).filter(|bytes| !bytes.is_empty())?;
        if location.format == CompressionFormat::None {
            return Some(Self::InFile(Arc::clone(image), range));
        }
        let len = Some(location.uncompressed_size).filter(|&len| len <= inflation_limit(bytes))?;
        let _lease = image.account().lease(len as usize).ok()?;
        let bytes = match location.format {
            CompressionFormat::Zlib => inflate(flate2::bufread::ZlibDecoder::new(bytes), len)?,
            CompressionFormat::Zstandard => inflate(zstd::Decoder::with_buffer(bytes).ok()?, len)?,
            _ => return None,
        };
        (bytes.len() as u64 == len).then_some(Self::Owned { bytes, _lease })
    }
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::InFile(image, range) => &image.bytes()[range.clone()],
            Self::Owned { bytes, .. } => bytes,
        }
    }
}

pub fn inflation_limit(compressed: &[u8]) -> u64 {
    let by_ratio = (compressed.len() as u64).saturating_mul(MAX_RATIO);
    by_ratio.clamp(ALWAYS_INFLATED_BYTES, MAX_INFLATED_BYTES)
}

/// Reads at most `limit + 1` bytes from `decoder`, so that the caller can detect an excess. Memory
/// is allocated for the actual output, and not for a claimed size.
pub fn inflate(decoder: impl Read, limit: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    decoder.take(limit + 1).read_to_end(&mut bytes).ok()?;
    bytes.shrink_to_fit();
    Some(bytes)
}

/// Finds a section by name. Old toolchains rename a compressed `.debug_x` to `.zdebug_x`.
pub(super) fn find<'a, 'f>(
    elf: &'f object::File<'a>,
    name: &str,
) -> Option<object::Section<'a, 'f>> {
    let compressed = || elf.section_by_name(&format!(".zdebug_{}", name.strip_prefix(".debug_")?));
    elf.section_by_name(name).or_else(compressed)
}
