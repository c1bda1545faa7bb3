//! From a place in a binary to a function, a source line and code. Everything loads on first use.

pub mod demangle;
pub mod disassemble;
mod dwarf;
mod elf;
pub mod image;
mod kernel;
mod locate;
mod plt;
mod table;
mod text_tables;
pub mod unwind;

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use log::warn;

use dwarf::Dwarf;
pub use dwarf::{Scope, SourceLine};
use image::Image;
use kernel::Kernel;
pub use locate::Sources;
use locate::{Found, Wanted};
use table::SymbolTable;

use crate::format::Pid;
use crate::format::side_band::BuildId;
use crate::host::running_kernel;

/// How many of the processes that mapped a binary are remembered as ways to reach it.
const MAX_USERS: usize = 4;

/// A binary, or something else that addresses fall in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DsoId(u32);

impl DsoId {
    /// Where addresses fall that nothing maps.
    pub const UNKNOWN: Self = Self(0);
}

/// A position in a DSO: an offset into a file, or for anything else an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    pub dso: DsoId,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    File {
        inode: Option<u64>,
    },
    Vdso {
        is_64_bit: bool,
    },
    Jit(Pid),
    Kernel,
    Module {
        start: u64,
    },
    /// One function that the kernel generated, named as the DSO is.
    Generated {
        start: u64,
        len: u64,
    },
    /// Memory that has no symbols.
    Anonymous,
}

/// What a recording says of a DSO. Mappings with equal descriptions share their symbols.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Description {
    pub path: Vec<u8>,
    pub origin: Origin,
    pub build_id: Option<BuildId>,
}

#[derive(Default)]
struct Contents {
    table: Arc<SymbolTable>,
    /// What to add to an address in the table to get a place's offset.
    shift: u64,
    binary: Option<Arc<Image>>,
    debug: Option<Arc<Image>>,
}

pub struct Dso {
    pub description: Description,
    /// As reports show it: `libc.so.6`, `[ext4]`.
    pub short_name: Vec<u8>,
    users: Vec<Pid>,
    contents: OnceCell<Contents>,
    dwarf: OnceCell<Option<Dwarf>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SymbolId {
    pub dso: DsoId,
    index: u32,
}

pub struct Symbols {
    sources: Sources,
    pub kernel: Kernel,
    vmlinux: OnceCell<Option<Contents>>,
    dsos: Vec<Dso>,
    /// Each with its process, and its length when it was read.
    jit_maps_read: RefCell<Vec<(DsoId, Pid, u64)>>,
    by_description: HashMap<Description, DsoId>,
}

impl Symbols {
    pub fn new(sources: Sources) -> Self {
        let (kernel, vmlinux, dsos, jit_maps_read, by_description) = Default::default();
        let mut symbols = Self { sources, kernel, vmlinux, dsos, jit_maps_read, by_description };
        symbols.register(
            Description { path: b"[unknown]".into(), origin: Origin::Anonymous, build_id: None },
            Pid::NONE,
        );
        symbols
    }

    pub fn register(&mut self, description: Description, user: Pid) -> DsoId {
        let id = *self.by_description.entry(description).or_insert_with_key(|description| {
            let (users, contents, dwarf) = Default::default();
            self.dsos.push(Dso {
                short_name: short_name(description),
                description: description.clone(),
                users,
                contents,
                dwarf,
            });
            DsoId(self.dsos.len() as u32 - 1)
        });
        self.add_user(id, user);
        id
    }

    /// Notes a process through which the binary may be in reach.
    pub fn add_user(&mut self, id: DsoId, user: Pid) {
        // The first user may be a long-lived server, and the latest ones are the likeliest to live.
        let users = &mut self.dsos[id.0 as usize].users;
        if user != Pid::NONE && !users.contains(&user) {
            if users.len() == MAX_USERS {
                users.remove(1);
            }
            users.push(user);
        }
    }

    pub fn dso(&self, id: DsoId) -> &Dso {
        &self.dsos[id.0 as usize]
    }

    pub fn dsos(&self) -> impl Iterator<Item = (DsoId, &Dso)> {
        (0..).map(DsoId).zip(&self.dsos)
    }

    /// Visits the offsets and the raw name of each symbol of a DSO.
    pub fn for_each_symbol(&self, dso: DsoId, mut visit: impl FnMut(Range<u64>, &[u8])) {
        let Contents { table, shift, .. } = self.contents(dso);
        for entry in table.entries() {
            visit(
                entry.start.wrapping_add(*shift)..entry.range().end.wrapping_add(*shift),
                table.raw_name(entry),
            );
        }
        table.release_pages();
    }

    /// Has the JIT maps that changed since they were read be read again. Their symbols' ids become
    /// invalid. Returns their DSOs.
    pub fn forget_grown_jit_maps(&mut self) -> Vec<DsoId> {
        let mut grown = Vec::new();
        self.jit_maps_read.get_mut().retain(|&(id, pid, len)| {
            let has_grown = self.sources.jit_map(pid).is_some_and(|file| file_len(&file) != len);
            grown.extend(has_grown.then_some(id));
            !has_grown && std::path::Path::new(&format!("/proc/{}", pid.0)).exists()
        });
        grown.iter().for_each(|id| drop(self.dsos[id.0 as usize].contents.take()));
        grown
    }

    pub fn prefetch_kernel(&self) {
        self.kernel.prefetch(&self.sources);
    }

    pub fn symbol_at(&self, place: Place) -> Option<SymbolId> {
        let Contents { table, shift, .. } = self.contents(place.dso);
        Some(SymbolId {
            dso: place.dso,
            index: table.find(place.offset.wrapping_sub(*shift))? as u32,
        })
    }

    /// The offsets that a symbol covers.
    pub fn range(&self, symbol: SymbolId) -> Range<u64> {
        let Contents { table, shift, .. } = self.contents(symbol.dso);
        let range = table.entries()[symbol.index as usize].range();
        range.start.wrapping_add(*shift)..range.end.wrapping_add(*shift)
    }

    pub fn raw_name(&self, symbol: SymbolId) -> &[u8] {
        let table = &self.contents(symbol.dso).table;
        table.raw_name(&table.entries()[symbol.index as usize])
    }

    pub fn name(&self, symbol: SymbolId) -> Cow<'_, [u8]> {
        demangle::demangle(self.raw_name(symbol))
    }

    /// The names that a user may know a symbol by: as in the binary, demangled, and for C++
    /// without its parameters.
    pub fn spellings(&self, symbol: SymbolId) -> Vec<Cow<'_, [u8]>> {
        demangle::spellings(self.raw_name(symbol))
    }

    /// The image that holds a place's code, and the address that it gives the place.
    pub fn code_at(&self, place: Place) -> Option<(&Arc<Image>, u64)> {
        if self.dso(place.dso).description.origin == Origin::Kernel {
            let vmlinux =
                self.vmlinux.get_or_init(|| self.kernel.vmlinux(&self.sources)).as_ref()?;
            return Some((vmlinux.binary.as_ref()?, place.offset.wrapping_sub(vmlinux.shift)));
        }
        let binary = self.contents(place.dso).binary.as_ref()?;
        Some((binary, binary.address_of(place.offset)?))
    }

    pub fn line_at(&self, place: Place) -> Option<SourceLine> {
        let (dwarf, address) = self.dwarf_at(place)?;
        dwarf.line(address)
    }

    /// The functions that are active at a place, innermost first. Empty without DWARF.
    pub fn scopes_at(&self, place: Place) -> Vec<Scope> {
        self.dwarf_at(place).map(|(dwarf, address)| dwarf.scopes(address)).unwrap_or_default()
    }

    fn dwarf_at(&self, place: Place) -> Option<(&Dwarf, u64)> {
        let (binary, address) = self.code_at(place)?;
        let dwarf = self.dso(place.dso).dwarf.get_or_init(|| {
            let mut images = self.contents(place.dso).debug.iter().chain([binary]);
            Dwarf::open(images.find(|image| image.has_section(".debug_info"))?, &self.sources)
        });
        Some((dwarf.as_ref()?, address))
    }

    fn contents(&self, id: DsoId) -> &Contents {
        let dso = self.dso(id);
        dso.contents.get_or_init(|| self.load(id))
    }

    fn load(&self, id: DsoId) -> Contents {
        let dso = self.dso(id);
        let Description { path, origin, build_id } = &dso.description;
        let of_table = |table| Contents { table: Arc::new(table), ..Contents::default() };
        match *origin {
            Origin::File { .. } | Origin::Vdso { .. } => {
                let found = self.find(dso);
                if found.binary.is_none() && found.saw_other_build {
                    warn_of_other_build(path, *build_id);
                }
                // Only the binary says where in the file its segments were.
                found.binary.map(|binary| Contents::of_elf(binary, found.debug)).unwrap_or_default()
            }
            Origin::Jit(pid) => {
                let file = self.sources.jit_map(pid);
                self.jit_maps_read.borrow_mut().push((id, pid, file.as_ref().map_or(0, file_len)));
                file.map(text_tables::jit_map).map(of_table).unwrap_or_default()
            }
            Origin::Kernel => self.kernel.contents(&self.sources),
            Origin::Module { start } => {
                self.kernel.module_contents(&self.sources, &dso.short_name, start, *build_id)
            }
            Origin::Generated { start, len } => {
                let mut table = SymbolTable::default();
                let entry = table.entry_named(start, len, path);
                table.extend(vec![entry]);
                of_table(table)
            }
            Origin::Anonymous => Contents::default(),
        }
    }

    /// A DSO's binary and its debug file, without its symbols.
    fn images(&self, id: DsoId) -> Option<(Image, Option<Image>)> {
        let found = self.find(self.dso(id));
        Some((found.binary?, found.debug))
    }

    fn find(&self, dso: &Dso) -> Found {
        let Description { ref path, origin, build_id } = dso.description;
        match origin {
            Origin::File { inode } => {
                self.sources.find(&Wanted { path, build_id, inode, users: &dso.users })
            }
            Origin::Vdso { is_64_bit } => self.find_vdso(build_id, is_64_bit),
            _ => Found::default(),
        }
    }

    fn find_vdso(&self, build_id: Option<BuildId>, is_64_bit: bool) -> Found {
        let is_recorded = |image: &Image| match build_id {
            Some(id) => image.build_id() == Some(id),
            None => is_64_bit && self.kernel.is_running(),
        };
        let cached = || locate::open_image(&self.sources.cache_entry(build_id?)?.join("vdso"));
        let image = running_kernel::vdso()
            .and_then(Image::from_bytes)
            .filter(is_recorded)
            .or_else(|| cached().filter(is_recorded));
        let debug =
            image.as_ref().and_then(|image| self.sources.with_build_id(image.build_id()?, []));
        Found { binary: image, debug, saw_other_build: false }
    }
}

fn warn_of_other_build(path: &[u8], recorded: Option<BuildId>) {
    warn!(
        "{} has another build id than the recorded {}, so its addresses stay unresolved; \
         put the recorded build under a folder and pass --symfs",
        crate::text::printable(path),
        recorded.map(|id| id.to_string()).unwrap_or_default()
    );
}

impl Contents {
    fn of_elf(binary: Image, debug: Option<Image>) -> Self {
        let (binary, debug) = (Arc::new(binary), debug.map(Arc::new));
        Self {
            table: Arc::new(elf::symbols(&binary, debug.as_ref())),
            shift: 0,
            binary: Some(binary),
            debug,
        }
    }
}

fn file_len(file: &std::fs::File) -> u64 {
    file.metadata().map_or(0, |file| file.len())
}

fn short_name(description: &Description) -> Vec<u8> {
    let file_name = description
        .path
        .rsplit(|&byte| byte == b'/')
        .find(|part| !part.is_empty())
        .unwrap_or_default();
    match (description.origin, memchr::memmem::rfind(file_name, b".ko")) {
        (Origin::Jit(pid), _) => format!("[JIT] tid {}", pid.0).into(),
        (Origin::Module { .. }, Some(len)) => {
            let name = file_name[..len].iter().map(|&byte| if byte == b'-' { b'_' } else { byte });
            [b'['].into_iter().chain(name).chain([b']']).collect()
        }
        _ => file_name.into(),
    }
}
