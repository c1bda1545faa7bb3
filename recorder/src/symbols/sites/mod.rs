//! Finds the sites in a binary where uprobes go.
//!
//! A probe that is not on the first byte of an instruction corrupts the program. So a function is
//! probed only if all of it decodes, and every jump within it lands on a decoded instruction.

mod call_code;
mod flow;
mod go;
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

pub use call_code::{CallCode, FunctionCode, SpanCode};
use flow::{Body, Flow};
pub use markers::Marker;

use super::image::Image;
use super::locate::Wanted;
use super::spelling::{clue, plainest, spellings};
use super::table::SymbolTable;
use super::unwind::Cfi;
use super::{Mapper, Provenance, SymbolSources};
use crate::near_misses::NearMisses;

/// The most probes that one function name may need in one binary.
const MAX_SITES: usize = 256;
/// How many functions that a probed function jumps to, as in a tail call, are probed as part of it.
const MAX_FOLLOWED: usize = 16;
/// C++ code calls this function at the start of every `catch` block.
const CATCH: &str = "__cxa_begin_catch";

/// What it means when a site's probe is hit. Each role has its own eBPF program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Return,
    /// A return of another function, which the named one can jump to.
    ReturnAfterJump,
    /// A jump to code that has no probes.
    Jump,
    /// A C++ exception is caught, which may have ended the call.
    Catch,
    /// The `END` of `--calls START..END`.
    End,
    // Sites are attached in this order. The roles that begin a call come last, so that no call
    // begins before the probes that end it are in place.
    /// The `START` of `--calls START..END`.
    Start,
    Entry,
    /// An entry that the function also jumps back to.
    EntryOrLoop,
    /// The probe is an event, and each hit is a sample.
    Sample,
    /// A command's entry point, where it is stopped until its other probes can be attached.
    Hold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub role: Role,
    pub offset: u64,
    /// The file offset of a USDT semaphore, or 0. It is a counter that the kernel increments, so
    /// that the program knows that it is being probed.
    pub semaphore: u64,
}

impl Site {
    fn at(offset: u64, role: Role) -> Self {
        Self { role, offset, semaphore: 0 }
    }
}

/// A binary in which sites are looked up.
pub struct SiteFinder {
    binary: Arc<Image>,
    debug: Option<Arc<Image>>,
    architecture: Architecture,
    symbols: OnceCell<SymbolTable>,
    cfi: OnceCell<Cfi>,
}

/// One copy of a function, or a part of one that the compiler has split off.
struct Function {
    extent: Range<u64>,
    /// Whether this is a split-off `.cold` part, which has no entry.
    is_cold_part: bool,
}

impl SiteFinder {
    /// `path` is the file's path as the process `user` sees it. `None` unless the file is a binary
    /// for this host's architecture.
    pub fn new(file: &File, path: &[u8], user: Option<Mapper>) -> Option<Self> {
        let binary =
            Image::new(file).filter(|it| it.architecture() == Some(Architecture::NATIVE))?;
        let users = user.as_slice();
        let provenance = Provenance::Unknown;
        let wanted = Wanted { path, build_id: None, inode: None, mappers: users, provenance };
        let is_stripped = !binary.has_section(".symtab");
        let debug =
            is_stripped.then(|| SymbolSources::default().debug_file(&wanted, Some(&binary)));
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

    /// Offers every function name as a suggestion for a name that was not found.
    pub fn offer_functions(&self, near: &mut NearMisses) {
        let table = self.symbols();
        for entry in table.entries() {
            near.offer(&plainest(table.raw_name(entry)));
        }
    }

    /// Whether an offset is in a code section other than the PLT.
    fn is_own_code(&self, offset: u64) -> bool {
        let contains_offset = |section: object::Section| {
            let range = section.file_range().map(|(start, len)| start..start.saturating_add(len));
            section.kind() == SectionKind::Text
                && !section.name().is_ok_and(|name| name.contains("plt"))
                && range.is_some_and(|range| range.contains(&offset))
        };
        self.binary.elf().is_some_and(|elf| elf.sections().any(contains_offset))
    }

    /// The ELF types (`STT_*`) of the defined symbols that have exactly this raw name.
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
        let table = self.symbols();
        let clue = clue(name);
        let mut found = Vec::<Function>::new();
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
                let is_cold_part = memchr::memmem::find(raw, b".cold").is_some();
                found.push(Function { extent: entry.range(), is_cold_part });
            }
            ensure!(
                found.len() <= MAX_SITES,
                "over {MAX_SITES} functions have this name; give a fuller name"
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

    /// A site at the entry of each copy of a function.
    pub fn entries(&self, name: &str, role: Role) -> Result<Vec<Site>> {
        let site = |function: Function| {
            // Go pads its functions, and on aarch64 keeps constants in the padding, so they are not
            // decoded.
            let offset = if self.binary.is_go() {
                let code = self.binary.bytes().get(function.extent.start as usize..);
                function.extent.start + go::stack_check_len(self.architecture, code.unwrap_or(&[]))
            } else {
                Self::entry_of(&self.decode(&function.extent)?)?
            };
            Ok(Site::at(offset, role))
        };
        self.functions(name)?.into_iter().filter(|it| !it.is_cold_part).map(site).collect()
    }

    /// The sites that are hit when a C++ exception is caught.
    pub fn catch_sites(&self) -> Vec<Site> {
        self.entries(CATCH, Role::Catch).unwrap_or_default()
    }

    /// Decodes the function that contains a jump's target. `None` if it cannot be probed.
    fn body_around(&self, target: u64) -> Option<Body> {
        let by_symbol = || Some(self.symbols().entries()[self.symbols().find(target)?].range());
        if !self.is_own_code(target) {
            return None;
        }
        let extent = self.cfi().function_at(target).or_else(by_symbol)?;
        self.decode(&extent).ok().filter(|body| body.has_instruction_at(target))
    }

    /// Adds the functions that `bodies` jump to, transitively, up to [`MAX_FOLLOWED`] of them.
    fn follow_jumps(&self, bodies: &mut Vec<Body>) {
        let max_len = bodies.len() + MAX_FOLLOWED;
        let mut next = 0;
        while let Some(body) = bodies.get(next) {
            for target in Vec::from_iter(body.targets()) {
                if bodies.len() < max_len && !bodies.iter().any(|it| it.extent.contains(&target)) {
                    bodies.extend(self.body_around(target));
                }
            }
            next += 1;
        }
    }

    /// The sites at which control leaves `bodies`.
    fn exits(&self, bodies: &[Body]) -> Vec<Site> {
        let is_probed = |target| bodies.iter().any(|body| body.extent.contains(&target));
        // A call can be tracked beyond a jump only on x86-64, where its return address stays at a
        // known place on the stack.
        let can_follow = self.architecture == Architecture::X86_64;
        let instructions = bodies
            .iter()
            .flat_map(|body| &body.instructions)
            .filter(|decoded| decoded.can_be_probed);
        let sites = instructions.filter_map(|decoded| {
            let role = match decoded.flow {
                Flow::Return => return Some(Site::at(decoded.offset, Role::Return)),
                Flow::Jump(target) | Flow::Branch(target) if is_probed(target) => return None,
                Flow::Indirect if self.cfi().has_frame_at(decoded.offset, self.architecture) => {
                    return None;
                }
                Flow::Jump(_) | Flow::Branch(_) | Flow::Indirect if can_follow => Role::Jump,
                Flow::Jump(_) | Flow::Indirect => Role::Return,
                _ => return None,
            };
            Some(Site::at(decoded.offset, role))
        });
        sites.collect()
    }

    /// The code of a span that has these sites.
    pub fn span_code(&self, sites: &[Site]) -> CallCode {
        let [starts, ends] = [Role::Start, Role::End].map(|role| {
            Vec::from_iter(sites.iter().filter(|site| site.role == role).map(|site| site.offset))
        });
        let mut bodies = Vec::<Body>::new();
        for &start in &starts {
            if !bodies.iter().any(|body| body.extent.contains(&start)) {
                let Some(body) = self.body_around(start) else { return CallCode::Opaque };
                bodies.push(body);
            }
        }
        let has_end = |body: &Body| ends.iter().any(|end| body.extent.contains(end));
        if bodies.is_empty() || !bodies.iter().all(has_end) {
            return CallCode::Opaque;
        }
        self.follow_jumps(&mut bodies);
        CallCode::Span(SpanCode { bodies, starts, ends })
    }

    /// The site at which a program's dynamic linker, or its own start-up code, has done its work.
    pub fn program_start(&self) -> Option<Site> {
        let main = self.entries("main", Role::Hold).ok().and_then(|sites| sites.first().copied());
        let entry_point = || self.binary.offset_of(self.binary.elf()?.entry());
        let is_dynamic = self.binary.has_section(".interp");
        main.filter(|_| !is_dynamic).or_else(|| Some(Site::at(entry_point()?, Role::Hold)))
    }

    /// If the kernel could increment this semaphore in the wrong mapping: its address, less that of
    /// the site. That happens where two writable segments share a page of the file, as lld and mold
    /// lay them out, for as long as the first is still writable.
    pub fn aliased_semaphore(&self, site: Site) -> Option<u64> {
        if site.semaphore == 0 || self.binary.writable_mappings_of(site.semaphore) < 2 {
            return None;
        }
        let [semaphore, code] = [site.semaphore, site.offset].map(|it| self.binary.address_of(it));
        Some(semaphore?.wrapping_sub(code?))
    }

    /// The sites at which calls of a function begin and end, and its code. `None` if the binary lacks
    /// the function.
    pub fn call_boundaries(&self, name: &str) -> Result<Option<(Vec<Site>, CallCode)>> {
        let functions = self.functions(name)?;
        if functions.iter().all(|function| function.is_cold_part) {
            return Ok(None);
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
        let mut entries = Vec::new();
        for (body, _) in
            bodies.iter().zip(&functions).filter(|(_, function)| !function.is_cold_part)
        {
            let offset = Self::entry_of(body)?;
            let mut targets = bodies.iter().flat_map(Body::targets);
            let loops = targets.any(|target| (body.extent.start..=offset).contains(&target));
            entries.push(body.extent.start..=offset);
            // Two probes on one instruction would run in an undefined order.
            sites.retain(|site| site.offset != offset);
            sites.push(Site::at(offset, if loops { Role::EntryOrLoop } else { Role::Entry }));
        }
        ensure!(
            sites.len() <= MAX_SITES,
            "it would take {} probes, and the limit is {MAX_SITES}; give a fuller name, or another",
            sites.len()
        );
        let mut extents = Vec::from_iter(bodies.into_iter().map(|body| body.extent));
        let jumped_to = extents.split_off(functions.len());
        for site in sites.iter_mut().filter(|site| site.role == Role::Return) {
            if jumped_to.iter().any(|extent| extent.contains(&site.offset)) {
                site.role = Role::ReturnAfterJump;
            }
        }
        Ok(Some((sites, CallCode::Function(FunctionCode { extents, entries, jumped_to }))))
    }
}
