//! The bytes of one ELF file, and the few facts that need no symbol table.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use object::{Object, ObjectSection, ObjectSegment, elf};
use recorder_common::kernel::Architecture;
use rustix::fs::{Mode, OFlags};

use super::section;
use crate::format::side_band::BuildId;
use crate::mapped::Mapped;

/// A file that cannot be mapped is read, up to this size.
const MAX_UNMAPPED_BYTES: u64 = 256 << 20;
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
}

impl Image {
    /// `None` if the file is not ELF.
    pub fn new(file: &File) -> Option<Self> {
        match Mapped::new(file) {
            Ok(mapped) => Self::with(Bytes::Mapped(mapped)),
            Err(_) => {
                let (len, mut bytes) = (file.metadata().ok()?.len(), Vec::new());
                (len <= MAX_UNMAPPED_BYTES)
                    .then(|| file.take(len).read_to_end(&mut bytes).ok())??;
                Self::from_bytes(bytes)
            }
        }
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        Self::with(Bytes::Owned(bytes))
    }

    fn with(bytes: Bytes) -> Option<Self> {
        let mut image = Self { bytes, segments: Vec::new(), checksum: 0 };
        image.checksum = image.front_checksum();
        let describe = |segment: object::Segment| {
            let (offset, file_len) = segment.file_range();
            Segment { address: segment.address(), memory_len: segment.size(), offset, file_len }
        };
        image.segments = image.elf()?.segments().map(describe).collect();
        Some(image)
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

    /// `None` for those that cannot be unwound.
    pub fn architecture(&self) -> Option<Architecture> {
        match u16::from_le_bytes(*self.bytes().get(MACHINE_OFFSET..)?.first_chunk()?) {
            elf::EM_X86_64 => Some(Architecture::X86_64),
            elf::EM_AARCH64 => Some(Architecture::Aarch64),
            _ => None,
        }
    }

    pub fn is_go(&self) -> bool {
        self.has_section(".go.buildinfo")
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|s| offset.wrapping_sub(s.offset) < s.file_len)?;
        Some((offset - segment.offset).wrapping_add(segment.address))
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let segment =
            self.segments.iter().find(|s| address.wrapping_sub(s.address) < s.memory_len)?;
        Some((address - segment.address).wrapping_add(segment.offset))
    }

    pub fn release_pages(&self) {
        if let Bytes::Mapped(mapped) = &self.bytes {
            mapped.release_pages();
        }
    }
}
