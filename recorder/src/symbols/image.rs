//! The bytes of one ELF file, and the few facts that need no symbol table.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::{Object, ObjectSection, ObjectSegment, SegmentFlags, elf};
use recorder_common::kernel::Architecture;
use rustix::fs::{Mode, OFlags};

use super::section;
use crate::format::side_band::BuildId;
use crate::mapped::Mapped;

/// A file that cannot be mapped is read, up to this size.
const MAX_UNMAPPED_BYTES: u64 = 256 << 20;
const MAX_SEGMENTS: usize = 256;
const FRONT_BYTES: usize = 4096;
const MACHINE_OFFSET: usize = 18;

/// Opens a file that someone else may control. Anything but a regular file is refused before it
/// is opened, since opening a FIFO blocks and opening a device can act on it.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let handle = File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let open = |path: &Path| {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        Ok(File::from(rustix::fs::open(path, flags, Mode::empty())?))
    };
    match open(format!("/proc/self/fd/{}", handle.as_raw_fd()).as_ref()) {
        Err::<_, io::Error>(error) if error.kind() == io::ErrorKind::NotFound => open(path),
        reopened => reopened,
    }
}

/// A loadable segment. It ties offsets in the file to the addresses that ELF and DWARF speak of.
#[derive(Clone, Copy, Debug)]
struct Segment {
    address: u64,
    memory_len: u64,
    offset: u64,
    file_len: u64,
    alignment: u64,
    is_executable: bool,
}

enum Bytes {
    Mapped(Mapped),
    Owned(Vec<u8>),
}

pub struct Image {
    bytes: Bytes,
    segments: Vec<Segment>,
    /// Of the front of the file, which holds its layout and its build id.
    checksum: u32,
    is_stand_in: bool,
}

impl Image {
    /// `None` if the file is not ELF.
    pub fn new(file: &File) -> Option<Self> {
        match Mapped::new(file) {
            Ok(mapped) => Self::with(Bytes::Mapped(mapped)),
            Err(_) => Self::copy_of(file),
        }
    }

    /// It stays as it is whatever happens to the file, and does not keep its file system busy.
    pub fn copy_of(file: &File) -> Option<Self> {
        let len = Some(file.metadata().ok()?.len()).filter(|&len| len <= MAX_UNMAPPED_BYTES)?;
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, 0).ok()?;
        Self::from_bytes(bytes)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        Self::with(Bytes::Owned(bytes))
    }

    fn with(bytes: Bytes) -> Option<Self> {
        let mut image = Self { bytes, segments: Vec::new(), checksum: 0, is_stand_in: false };
        image.checksum = image.front_checksum();
        let describe = |segment: object::Segment| {
            let (offset, file_len) = segment.file_range();
            let (address, memory_len, alignment) =
                (segment.address(), segment.size(), segment.align());
            let is_executable = matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & elf::PF_X != 0);
            Segment { address, memory_len, offset, file_len, alignment, is_executable }
        };
        image.segments = image.elf()?.segments().take(MAX_SEGMENTS).map(describe).collect();
        Some(image)
    }

    /// Has a debug file stand in for its binary. It has no code, and its segments have lost their
    /// offsets: linkers put each at the first one that is aligned as its address is.
    pub fn into_stand_in(mut self) -> Self {
        let mut end = 0u64;
        for segment in &mut self.segments {
            let alignment = segment.alignment.max(1);
            segment.offset = end.wrapping_add(segment.address.wrapping_sub(end) % alignment);
            segment.file_len = segment.memory_len;
            end = segment.offset.wrapping_add(segment.file_len);
        }
        Self { is_stand_in: true, ..self }
    }

    pub fn is_stand_in(&self) -> bool {
        self.is_stand_in
    }

    /// The memory that it takes if it is a copy.
    pub fn copied_bytes(&self) -> Option<usize> {
        matches!(self.bytes, Bytes::Owned(_)).then(|| self.bytes().len())
    }

    fn front_checksum(&self) -> u32 {
        crc32fast::hash(&self.bytes()[..self.bytes().len().min(FRONT_BYTES)])
    }

    /// False once the file is seen to have been overwritten in place.
    pub fn is_intact(&self) -> bool {
        match &self.bytes {
            Bytes::Mapped(mapped) => {
                self.front_checksum() == self.checksum && !mapped.was_cut_short()
            }
            Bytes::Owned(_) => true,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Mapped(mapped) => mapped.as_ref(),
            Bytes::Owned(bytes) => bytes,
        }
    }

    pub fn elf(&self) -> Option<object::File<'_>> {
        object::File::parse(self.bytes()).ok()
    }

    pub fn build_id(&self) -> Option<BuildId> {
        BuildId::new(self.elf()?.build_id().ok()??)
    }

    pub fn has_section(&self, name: &str) -> bool {
        let section = self.elf().and_then(|elf| section::find(&elf, name)?.file_range());
        section.is_some_and(|(_, len)| len > 0)
    }

    /// As ELF numbers it, if it is little-endian.
    pub fn machine(&self) -> Option<u16> {
        Some(u16::from_le_bytes(*self.bytes().get(MACHINE_OFFSET..)?.first_chunk()?))
    }

    /// `None` for those that cannot be unwound.
    pub fn architecture(&self) -> Option<Architecture> {
        match self.machine()? {
            elf::EM_X86_64 => Some(Architecture::X86_64),
            elf::EM_AARCH64 => Some(Architecture::Aarch64),
            _ => None,
        }
    }

    pub fn is_go(&self) -> bool {
        [".go.buildinfo", ".gopclntab"].into_iter().any(|name| self.has_section(name))
    }

    /// The first address and the offsets of each segment that holds code.
    pub fn code_segments(&self) -> impl Iterator<Item = (u64, Range<u64>)> {
        let segments = self.segments.iter().filter(|segment| segment.is_executable);
        segments.map(|it| (it.address, it.offset..it.offset.saturating_add(it.file_len)))
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let within = offset.checked_sub(segment.offset).filter(|&it| it < segment.file_len)?;
            segment.address.checked_add(within)
        })
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let within =
                address.checked_sub(segment.address).filter(|&it| it < segment.memory_len)?;
            segment.offset.checked_add(within)
        })
    }

    pub fn release_pages(&self) {
        if let Bytes::Mapped(mapped) = &self.bytes {
            mapped.release_pages();
        }
    }
}
