//! The bytes of one ELF file, and what can be read from them without a symbol table.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::OnceLock;

use object::read::elf::FileHeader;
use object::{Endianness, Object, ObjectSection, ObjectSegment, SegmentFlags, elf};
use recorder_common::kernel::Architecture;
use rustix::fs::{Mode, OFlags};

use super::budget::{Account, Budget};
use super::section;
use crate::format::side_band::BuildId;
use crate::host::{procfs, users};
use crate::mapped::Mapped;

/// A file that cannot be mapped is read into memory, up to this size.
const MAX_UNMAPPED_BYTES: u64 = 256 << 20;
/// The limit on the dynamic symbols that are searched for a name. Node has 75,000.
pub const MAX_SEARCHED_SYMBOLS: usize = 1 << 19;
const MAX_SEGMENTS: usize = 256;
/// How much of the start of a file is checksummed, to notice when it is overwritten.
const FRONT_BYTES: usize = 4096;
/// The offset of `e_machine` in the ELF header.
const MACHINE_OFFSET: usize = 18;
/// How much of a file is resident at a time while the whole file is checksummed.
const SCANNED_BYTES: usize = 4 << 20;

/// Opens a file that someone else may control. Anything but a regular file is refused before it
/// is opened, since opening a FIFO blocks and opening a device can act on it.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let handle = File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    match reopen_regular(&handle) {
        // There is no /proc.
        Err(error) if error.kind() == io::ErrorKind::NotFound => open_without_waiting(path),
        reopened => reopened,
    }
}

/// Like [`open_regular`], for an `O_PATH` descriptor.
pub fn reopen_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    open_without_waiting(&procfs::path_of(handle))
}

fn open_without_waiting(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(File::from(rustix::fs::open(path, flags, Mode::empty())?))
}

/// Whether the file has more sections or segments than its ELF header can count. Such a file is
/// refused: parsing takes time and memory for each of them, and only object files have that many.
fn has_too_many_sections_or_segments(bytes: &[u8]) -> bool {
    fn by<Header: FileHeader>(bytes: &[u8]) -> Option<bool> {
        let header = Header::parse(bytes).ok()?;
        let endian = header.endian().ok()?;
        let has_sections = header.e_shoff(endian).into() != 0;
        Some(has_sections && header.e_shnum(endian) == 0 || header.e_phnum(endian) == elf::PN_XNUM)
    }
    by::<elf::FileHeader64<Endianness>>(bytes)
        .or_else(|| by::<elf::FileHeader32<Endianness>>(bytes))
        .unwrap_or(false)
}

/// See [`Image::load_bias`]. `segments` are those of [`Image::code_segments`].
pub fn load_bias(
    segments: impl IntoIterator<Item = (u64, Range<u64>)>,
    addresses: &Range<u64>,
    bias: u64,
) -> Option<u64> {
    let [start, end] = [addresses.start, addresses.end].map(|it| it.wrapping_sub(bias));
    let (address, offsets) =
        segments.into_iter().find(|(_, it)| it.start < end && start < it.end)?;
    Some(bias.wrapping_add(offsets.start).wrapping_sub(address))
}

/// A loadable segment, which maps file offsets to the addresses that ELF and DWARF use.
#[derive(Clone, Copy, Debug)]
struct Segment {
    address: u64,
    memory_len: u64,
    offset: u64,
    file_len: u64,
    alignment: u64,
    is_executable: bool,
    is_writable: bool,
}

enum Bytes {
    Mapped(Mapped),
    Owned(Vec<u8>),
}

pub struct Image {
    bytes: Bytes,
    segments: Vec<Segment>,
    /// The checksum of the start of the file, which contains its layout and its build id.
    front_checksum: u32,
    is_stand_in: bool,
    /// The uid of the file's owner.
    owner: Option<u32>,
    account: OnceLock<Account>,
}

impl Image {
    /// `None` if the file is not ELF.
    pub fn new(file: &File) -> Option<Self> {
        match Mapped::new(file) {
            Ok(mapped) => Self::with(Bytes::Mapped(mapped), Some(file.metadata().ok()?.uid())),
            Err(_) => Self::copy_of(file),
        }
    }

    /// Reads the file into memory. Unlike a mapping, the copy does not change with the file, and
    /// does not keep its file system busy.
    pub fn copy_of(file: &File) -> Option<Self> {
        let metadata =
            file.metadata().ok().filter(|metadata| metadata.len() <= MAX_UNMAPPED_BYTES)?;
        let mut bytes = vec![0; metadata.len() as usize];
        file.read_exact_at(&mut bytes, 0).ok()?;
        Self::with(Bytes::Owned(bytes), Some(metadata.uid()))
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        Self::with(Bytes::Owned(bytes), None)
    }

    fn with(bytes: Bytes, owner: Option<u32>) -> Option<Self> {
        let mut image = Self {
            bytes,
            segments: Vec::new(),
            front_checksum: 0,
            is_stand_in: false,
            owner,
            account: OnceLock::new(),
        };
        if has_too_many_sections_or_segments(image.bytes()) {
            return None;
        }
        image.front_checksum = image.front_checksum();
        let describe = |segment: object::Segment| {
            let (offset, file_len) = segment.file_range();
            let has = |flag| matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & flag != 0);
            Segment {
                address: segment.address(),
                memory_len: segment.size(),
                offset,
                file_len,
                alignment: segment.align(),
                is_executable: has(elf::PF_X),
                is_writable: has(elf::PF_W),
            }
        };
        image.segments = image.elf()?.segments().take(MAX_SEGMENTS).map(describe).collect();
        Some(image)
    }

    /// Makes a debug file usable in place of its missing binary. A debug file has no code, and its
    /// segments have lost their file offsets. They are recomputed as linkers assign them: each
    /// segment gets the first free offset that equals its address modulo its alignment.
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

    /// The size of the image if it was copied into memory. `None` if it is mapped.
    pub fn copied_bytes(&self) -> Option<usize> {
        matches!(self.bytes, Bytes::Owned(_)).then(|| self.bytes().len())
    }

    /// From now on, memory that is allocated for this image counts against its owner's share of
    /// `budget`. An owner who could kill the recorder anyway has no limit.
    pub fn charge_to(&self, budget: &Budget) {
        if let Some(owner) = self.owner.filter(|&owner| !users::is_trusted(owner)) {
            self.account.get_or_init(|| budget.account(owner));
        }
    }

    pub fn account(&self) -> Account {
        self.account.get().cloned().unwrap_or_default()
    }

    /// The CRC-32 of the whole file, for comparison with a `.gnu_debuglink` section.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for part in self.bytes().chunks(SCANNED_BYTES) {
            hasher.update(part);
            self.release_pages();
        }
        hasher.finalize()
    }

    fn front_checksum(&self) -> u32 {
        crc32fast::hash(&self.bytes()[..self.bytes().len().min(FRONT_BYTES)])
    }

    /// False once the file is seen to have been overwritten in place.
    pub fn is_intact(&self) -> bool {
        match &self.bytes {
            Bytes::Mapped(mapped) => {
                self.front_checksum() == self.front_checksum && !mapped.was_cut_short()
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

    /// Whether it is a program and not a library. Either can be position-independent.
    pub fn is_program(&self) -> bool {
        let Some(elf) = self.elf() else { return false };
        let dynamic = elf.section_by_name(".dynamic").and_then(|it| it.data().ok()).unwrap_or(&[]);
        let marks_program = |entry: &[[u8; 8]; 2]| {
            let [tag, value] = entry.map(u64::from_le_bytes);
            // A linker too old for the flag gives a program the entry for debuggers.
            tag == object::elf::DT_DEBUG as u64
                || tag == object::elf::DT_FLAGS_1 as u64
                    && value & u64::from(object::elf::DF_1_PIE) != 0
        };
        elf.kind() == object::ObjectKind::Executable
            || dynamic.as_chunks().0.as_chunks().0.iter().any(marks_program)
    }

    pub fn has_section(&self, name: &str) -> bool {
        let section = self.elf().and_then(|elf| section::find(&elf, name)?.file_range());
        section.is_some_and(|(_, len)| len > 0)
    }

    /// The ELF `e_machine` value, assuming that the file is little-endian.
    pub fn machine(&self) -> Option<u16> {
        Some(u16::from_le_bytes(*self.bytes().get(MACHINE_OFFSET..)?.first_chunk()?))
    }

    /// `None` for an architecture whose stacks cannot be unwound.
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

    /// How many writable segments map the page of the file that has this offset.
    pub fn writable_mappings_of(&self, offset: u64) -> usize {
        let page = |offset: u64| offset / rustix::param::page_size() as u64;
        let maps_it = |it: &&Segment| {
            let last = it.offset.saturating_add(it.file_len).saturating_sub(1);
            it.is_writable && (page(it.offset)..=page(last)).contains(&page(offset))
        };
        self.segments.iter().filter(maps_it).count()
    }

    /// The start address and the range of file offsets of each executable segment.
    pub fn code_segments(&self) -> impl Iterator<Item = (u64, Range<u64>)> {
        let segments = self.segments.iter().filter(|segment| segment.is_executable);
        segments.map(|it| (it.address, it.offset..it.offset.saturating_add(it.file_len)))
    }

    /// What is added to the binary's addresses, if its code is mapped at `addresses`, which less `bias`
    /// are offsets in the file.
    pub fn load_bias(&self, addresses: &Range<u64>, bias: u64) -> Option<u64> {
        load_bias(self.code_segments(), addresses, bias)
    }

    /// Whether the binary has a variable's place at an address.
    pub fn is_writable_at(&self, address: u64) -> bool {
        let contains = |it: &Segment| address.wrapping_sub(it.address) < it.memory_len;
        self.segments.iter().any(|it| it.is_writable && contains(it))
    }

    /// The bytes from an address to the end of its segment, if that is read-only.
    pub fn constants_from(&self, address: u64) -> Option<&[u8]> {
        let contains = |it: &&Segment| address.wrapping_sub(it.address) < it.file_len;
        let segment = self.segments.iter().find(contains).filter(|it| !it.is_writable)?;
        let bytes =
            self.bytes().get(segment.offset as usize..)?.get(..segment.file_len as usize)?;
        (!self.is_stand_in).then(|| &bytes[(address - segment.address) as usize..])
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
