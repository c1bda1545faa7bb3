//! The contents of an ELF section, compressed or not. No size that the file claims is trusted.

use std::io::Read;
use std::ops::{Deref, Range};
use std::sync::Arc;

use object::{CompressionFormat, Object, ObjectSection};

use super::image::Image;

/// What a section may inflate to, whatever it claims: any to the first size, and a larger one by
/// the ratio. Debug information shrinks to about a quarter.
const ALWAYS_INFLATED_BYTES: u64 = 64 << 20;
const MAX_RATIO: u64 = 64;
const MAX_INFLATED_BYTES: u64 = 4 << 30;

pub enum Section {
    InFile(Arc<Image>, Range<usize>),
    Owned(Vec<u8>),
}

impl Default for Section {
    fn default() -> Self {
        Self::Owned(Vec::new())
    }
}

impl Section {
    /// `None` if it is missing, empty or damaged.
    pub fn read(image: &Arc<Image>, name: &str) -> Option<Self> {
        let place = find(&image.elf()?, name)?.compressed_file_range().ok()?;
        let start = usize::try_from(place.offset).ok()?;
        let range = start..start.checked_add(place.compressed_size.try_into().ok()?)?;
        let bytes = image.bytes().get(range.clone()).filter(|bytes| !bytes.is_empty())?;
        let inflated = match place.format {
            CompressionFormat::None => return Some(Self::InFile(Arc::clone(image), range)),
            CompressionFormat::Zlib => inflate(flate2::bufread::ZlibDecoder::new(bytes), bytes),
            CompressionFormat::Zstandard => inflate(zstd::Decoder::with_buffer(bytes).ok()?, bytes),
            _ => None,
        };
        inflated.filter(|it| it.len() as u64 == place.uncompressed_size).map(Self::Owned)
    }
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::InFile(image, range) => &image.bytes()[range.clone()],
            Self::Owned(bytes) => bytes,
        }
    }
}

/// What `decoder` makes of `compressed`. Memory follows what really comes out.
pub fn inflate(decoder: impl Read, compressed: &[u8]) -> Option<Vec<u8>> {
    let by_ratio = (compressed.len() as u64).saturating_mul(MAX_RATIO);
    let (limit, mut bytes) =
        (by_ratio.clamp(ALWAYS_INFLATED_BYTES, MAX_INFLATED_BYTES), Vec::new());
    let len = decoder.take(limit + 1).read_to_end(&mut bytes).ok()?;
    bytes.shrink_to_fit();
    (len as u64 <= limit).then_some(bytes)
}

/// Old toolchains mark a compressed section by its name.
pub(super) fn find<'a, 'f>(
    elf: &'f object::File<'a>,
    name: &str,
) -> Option<object::Section<'a, 'f>> {
    let compressed = || elf.section_by_name(&format!(".zdebug_{}", name.strip_prefix(".debug_")?));
    elf.section_by_name(name).or_else(compressed)
}
