//! The places in a binary where probes go.
//!
//! A probe that is not on the first byte of an instruction corrupts the program. So code is probed
//! only where its whole function decodes, and every jump in it agrees with that decoding.

mod flow;
mod markers;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolFlags, elf};
use recorder_common::kernel::Architecture;

use flow::{Body, Flow};
pub use markers::Marker;

use super::image::Image;
use super::locate::Wanted;
use super::spelling::{clue, plainest, spellings};
use super::table::SymbolTable;
use super::unwind::Cfi;
use super::{Provenance, Sources, User};
use crate::near_misses::NearMisses;

/// The most probes that one name may take in one binary.
const MAX_SITES: usize = 256;
/// How many of the functions that it ends by jumping to are probed as a part of it.
const MAX_FOLLOWED: usize = 16;
/// C++ calls it at the start of every `catch`.
const CATCH: &str = "__cxa_begin_catch";

/// What a hit means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Return,
    /// A jump to code that has no probes.
    Jump,
    Catch,
    End,
    // Those that begin a call come last, so that it never lacks the probes that end it.
    Start,
    Entry,
    /// An entry that the function also jumps back to.
    EntryOrLoop,
    Sample,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub role: Role,
    pub offset: u64,
    /// The offset of a count that tells the program of the probe, or 0. The kernel keeps it.
    pub semaphore: u64,
}

impl Site {
    fn at(offset: u64, role: Role) -> Self {
        Self { role, offset, semaphore: 0 }
    }
}

/// A binary that is searched for them.
pub struct Searched {
    binary: Arc<Image>,
    debug: Option<Arc<Image>>,
    architecture: Architecture,
    symbols: OnceCell<SymbolTable>,
    cfi: OnceCell<Cfi>,
}

/// One copy of a function, or a part of one that the compiler has split off.
struct Function {
    extent: Range<u64>,
    is_part: bool,
}

impl Searched {
    /// `path` is its name among the files of `user`. `None` unless it is code for this machine.
    pub fn new(file: &File, path: &[u8], user: Option<User>) -> Option<Self> {
        let binary =
            Image::new(file).filter(|it| it.architecture() == Some(Architecture::NATIVE))?;
        let (users, provenance) = (user.as_slice(), Provenance::Unknown);
        let wanted = Wanted { path, build_id: None, inode: None, users, provenance };
        let is_stripped = !binary.has_section(".symtab");
        let debug = is_stripped.then(|| Sources::default().debug_file(&wanted, Some(&binary)));
        Self::of_images(binary, debug.flatten())
    }

    pub fn of_images(binary: Image, debug: Option<Image>) -> Option<Self> {
        Some(Self {
            architecture: binary.architecture()?,
            binary: Arc::new(binary),
            debug: debug.map(Arc::new),
            symbols: OnceCell::new(),
            cfi: OnceCell::new(),
        })
    }

    fn symbols(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| {
            super::elf::symbols(&self.binary, self.debug.as_ref()).unwrap_or_default()
        })
    }

    fn cfi(&self) -> &Cfi {
        self.cfi.get_or_init(|| Cfi::new(Arc::clone(&self.binary), self.debug.clone()))
    }

    pub fn markers(&self) -> Vec<Marker> {
        markers::read(&self.binary, self.architecture)
    }

    pub fn offer_functions(&self, near: &mut NearMisses) {
        let table = self.symbols();
        table.entries().iter().for_each(|entry| near.offer(&plainest(table.raw_name(entry))));
    }

    /// Whether an offset is in code, other than the stubs that lead to other binaries.
    fn is_own_code(&self, offset: u64) -> bool {
        let pins = |section: object::Section| {
            let range = section.file_range().map(|(start, len)| start..start.saturating_add(len));
            section.kind() == SectionKind::Text
                && !section.name().is_ok_and(|name| name.contains("plt"))
                && range.is_some_and(|range| range.contains(&offset))
        };
        self.binary.elf().is_some_and(|elf| elf.sections().any(pins))
    }

    /// The ELF types of the symbols of that very name.
    fn types_of(&self, raw: &[u8]) -> Vec<u8> {
        let mut types = Vec::new();
        for elf in [&self.binary].into_iter().chain(&self.debug).filter_map(|image| image.elf()) {
            for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
                if let SymbolFlags::Elf { st_info, .. } = symbol.flags()
                    && !symbol.is_undefined()
                    && symbol.name_bytes() == Ok(raw)
                {
                    types.push(st_info & 0xf);
                }
            }
        }
        types
    }

    fn functions(&self, name: &str) -> Result<Vec<Function>> {
        let (table, clue, mut found) = (self.symbols(), clue(name), Vec::<Function>::new());
        let finder = memchr::memmem::Finder::new(clue);
        for entry in table.entries() {
            let raw = table.raw_name(entry);
            let is_named = finder.find(raw).is_some()
                && spellings(raw).iter().any(|spelling| **spelling == *name.as_bytes());
            if !is_named || !self.is_own_code(entry.start) {
                continue;
            }
            let types = self.types_of(raw);
            ensure!(
                !types.contains(&elf::STT_GNU_IFUNC),
                "it only chooses one of several versions as the program starts; name the version that \
                 a profile shows"
            );
            let is_new = found.last().is_none_or(|last| last.extent.start != entry.start);
            if is_new && (types.is_empty() || types.contains(&elf::STT_FUNC)) {
                let is_part = memchr::memmem::find(raw, b".cold").is_some();
                found.push(Function { extent: entry.range(), is_part });
            }
            ensure!(
                found.len() <= MAX_SITES,
                "over {MAX_SITES} functions bear it; give a fuller name"
            );
        }
        Ok(found)
    }

    fn decode(&self, extent: &Range<u64>) -> Result<Body> {
        let code = self.binary.bytes().get(extent.start as usize..extent.end as usize);
        code.and_then(|code| Body::decode(self.architecture, code, extent.start)).context(
            "its code has data or unknown instructions in it, so a probe could do harm; name one of \
             its callers",
        )
    }

    fn entry_of(body: &Body) -> Result<u64> {
        body.entry()
            .context("the kernel cannot probe its first instructions; name one of its callers")
    }

    /// Where each copy of a function is entered.
    pub fn entries(&self, name: &str, role: Role) -> Result<Vec<Site>> {
        let site = |function: Function| {
            // Go pads its functions, and keeps constants in that on aarch64.
            let offset = match self.binary.is_go() {
                true => function.extent.start,
                false => Self::entry_of(&self.decode(&function.extent)?)?,
            };
            Ok(Site::at(offset, role))
        };
        self.functions(name)?.into_iter().filter(|it| !it.is_part).map(site).collect()
    }

    /// Where exceptions are caught.
    pub fn catches(&self) -> Vec<Site> {
        self.entries(CATCH, Role::Catch).unwrap_or_default()
    }

    /// The function that a jump leads into, if that can be probed.
    fn body_around(&self, target: u64) -> Option<Body> {
        let by_symbol = || Some(self.symbols().entries()[self.symbols().find(target)?].range());
        self.is_own_code(target).then_some(())?;
        let extent = self.cfi().function_at(target).or_else(by_symbol)?;
        self.decode(&extent).ok().filter(|body| body.has_instruction_at(target))
    }

    /// Adds those that they jump to, and so on.
    fn follow_jumps(&self, bodies: &mut Vec<Body>) {
        let (most, mut next) = (bodies.len() + MAX_FOLLOWED, 0);
        while let Some(body) = bodies.get(next) {
            for target in Vec::from_iter(body.targets()) {
                if bodies.len() < most && !bodies.iter().any(|it| it.extent.contains(&target)) {
                    bodies.extend(self.body_around(target));
                }
            }
            next += 1;
        }
    }

    fn exits(&self, bodies: &[Body]) -> Vec<Site> {
        let is_probed = |target| bodies.iter().any(|body| body.extent.contains(&target));
        // Only x86-64 has the return address in a known place, by which a call can be followed on.
        let can_follow = self.architecture == Architecture::X86_64;
        let steps = bodies.iter().flat_map(|body| &body.steps).filter(|step| step.takes_probe);
        let sites = steps.filter_map(|step| {
            let role = match step.flow {
                Flow::Return => return Some(Site::at(step.offset, Role::Return)),
                Flow::Jump(target) | Flow::Branch(target) if is_probed(target) => return None,
                Flow::Computed if self.cfi().has_frame_at(step.offset, self.architecture) => {
                    return None;
                }
                Flow::Jump(_) | Flow::Branch(_) | Flow::Computed if can_follow => Role::Jump,
                Flow::Jump(_) | Flow::Computed => Role::Return,
                _ => return None,
            };
            Some(Site::at(step.offset, role))
        });
        sites.collect()
    }

    /// Where a function's calls begin and end. None if the binary lacks it.
    pub fn bounds(&self, name: &str) -> Result<Vec<Site>> {
        let functions = self.functions(name)?;
        if functions.iter().all(|function| function.is_part) {
            return Ok(Vec::new());
        } else if self.binary.is_go() {
            bail!(
                "Go moves its stacks and its goroutines between threads, so its calls cannot be \
                 followed; use --filter 'stack == {name}'"
            );
        }
        let mut bodies: Vec<_> = functions
            .iter()
            .map(|function| self.decode(&function.extent))
            .collect::<Result<_>>()?;
        self.follow_jumps(&mut bodies);
        let mut sites = self.exits(&bodies);
        for (body, _) in bodies.iter().zip(&functions).filter(|(_, function)| !function.is_part) {
            let (offset, mut targets) =
                (Self::entry_of(body)?, bodies.iter().flat_map(Body::targets));
            let loops = targets.any(|target| (body.extent.start..=offset).contains(&target));
            // Two probes on one instruction would run in no certain order.
            sites.retain(|site| site.offset != offset);
            sites.push(Site::at(offset, if loops { Role::EntryOrLoop } else { Role::Entry }));
        }
        ensure!(
            sites.len() <= MAX_SITES,
            "it would take {} probes, and the limit is {MAX_SITES}; give a fuller name, or another",
            sites.len()
        );
        Ok(sites)
    }
}
