//! Finds the sites in a binary where uprobes go.
//!
//! A probe that is not on the first byte of an instruction corrupts the program. So a function is
//! probed only if all of it decodes, and every jump within it lands on a decoded instruction.

mod allocator;
mod call_code;
mod calls;
mod effects;
mod emulated;
mod flow;
mod go;
mod markers;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolFlags, elf};
use recorder_common::kernel::Architecture;
use recorder_common::probes::{Cookie, Trap};

pub use allocator::HeapRole;
pub use call_code::{CallCode, FunctionCode, SpanCode};
use flow::{Body, DecodedInstruction};
pub use markers::Marker;

use super::image::Image;
use super::locate::Wanted;
use super::spelling::{clue, plainest, spellings};
use super::table::SymbolTable;
use super::unwind::Cfi;
use super::variables::Variables;
use super::{Mapper, Provenance, SymbolSources};
use crate::host::btf::Btf;
use crate::host::cpus;
use crate::host::kernel_types::has_cookies;
use crate::near_misses::NearMisses;
use foldhash::HashSet;

/// The most probes that one function name may need in one binary.
const MAX_SITES: usize = 256;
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
    /// The entry and the return of a function that is trivial all through.
    WholeCall,
    /// The probe is an event, and each hit is a sample.
    Sample,
    /// A command's entry point, where it is stopped until its other probes can be attached.
    Hold,
    Heap(HeapRole),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub role: Role,
    pub offset: u64,
    /// The file offset of a USDT semaphore, or 0. It is a counter that the kernel increments, so
    /// that the program knows that it is being probed.
    pub semaphore: u64,
    pub cookie: Cookie,
}

impl Site {
    /// A site at which the function has put nothing on the stack.
    pub fn at(offset: u64, role: Role, trap: Trap) -> Self {
        Self { role, offset, semaphore: 0, cookie: Cookie::of(trap) }
    }

    fn on(instruction: &DecodedInstruction, role: Role) -> Self {
        Self::at(instruction.offset, role, instruction.effects.trap)
    }

    pub fn is_stepped(&self) -> bool {
        self.cookie.trap() == Trap::Stepped as usize
    }
}

/// What this kernel allows of moving probes to emulated instructions.
#[derive(Clone, Copy, Default)]
pub struct SiteRules {
    /// Whether a program can be told how large the frame is at its site.
    pub has_cookies: bool,
    /// Not where threads can have shadow stacks, which an emulated call may leave out of step.
    pub may_probe_calls: bool,
    /// Whether the registers with a function's arguments must be intact at its entry's site.
    pub keeps_arguments: bool,
}

impl SiteRules {
    pub fn of_this_kernel(btf: Option<&Btf>) -> Self {
        Self {
            has_cookies: btf.is_some_and(has_cookies),
            may_probe_calls: !cpus::have_shadow_stacks(),
            keeps_arguments: false,
        }
    }
}

/// The extent of the function that the one at `offsets` jumps to last, if the unwind tables have it.
pub fn last_tail_callee(image: &Arc<Image>, offsets: &Range<u64>) -> Option<Range<u64>> {
    let code = image.bytes().get(offsets.start as usize..offsets.end as usize)?;
    let body = Body::decode(image.architecture()?, code, offsets.start)?;
    let target = body.instructions.iter().rev().find_map(|it| match it.flow {
        flow::Flow::Jump(target) if !offsets.contains(&target) => Some(target),
        _ => None,
    })?;
    Cfi::new(Arc::clone(image), None).function_at(target).filter(|it| it.start == target)
}

/// A binary in which sites are looked up.
pub struct SiteFinder {
    binary: Arc<Image>,
    debug: Option<Arc<Image>>,
    architecture: Architecture,
    rules: SiteRules,
    symbols: OnceCell<SymbolTable>,
    cfi: OnceCell<Cfi>,
}

/// One copy of a function, or a part of one that the compiler has split off.
struct Function {
    extent: Range<u64>,
    /// Whether this is a split-off `.cold` part, which has no entry.
    is_cold_part: bool,
}

impl Function {
    fn new(raw_name: &[u8], extent: Range<u64>) -> Self {
        Self { extent, is_cold_part: memchr::memmem::find(raw_name, b".cold").is_some() }
    }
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
            rules: SiteRules::default(),
            binary: Arc::new(binary),
            debug: debug.map(Arc::new),
            symbols: OnceCell::new(),
            cfi: OnceCell::new(),
        })
    }

    pub fn with_rules(self, rules: SiteRules) -> Self {
        Self { rules, ..self }
    }

    fn symbols(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| {
            super::elf::symbols(&self.binary, self.debug.as_ref()).unwrap_or_default()
        })
    }

    fn cfi(&self) -> &Cfi {
        self.cfi.get_or_init(|| Cfi::new(Arc::clone(&self.binary), self.debug.clone()))
    }

    pub fn image(&self) -> &Image {
        &self.binary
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
                found.push(Function::new(raw, entry.range()));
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

    fn entry_of(body: &Body) -> Result<&DecodedInstruction> {
        body.entry()
            .context("the kernel cannot probe its first instructions; name one of its callers")
    }

    /// The instructions that the probe at a function's entry may be moved to.
    fn prologue<'a>(&self, body: &'a Body, targets: &HashSet<u64>) -> &'a [DecodedInstruction] {
        let all = emulated::prologue(body, targets);
        let first_change = all.iter().position(|it| !it.effects.is_no_op);
        first_change.filter(|_| self.rules.keeps_arguments).map_or(all, |last| &all[..=last])
    }

    /// The raw name of the function that covers an offset, and the offset at which it starts.
    pub fn function_at(&self, offset: u64) -> Option<(&[u8], u64)> {
        let table = self.symbols();
        let entry = &table.entries()[table.find(offset)?];
        Some((table.raw_name(entry), entry.start))
    }

    pub fn variables(&self) -> Variables {
        Variables::new(Arc::clone(&self.binary), self.debug.clone())
    }

    /// A site on an instruction that a probe has been moved to. `None` unless the kernel emulates it,
    /// and the role's program can do its work there.
    fn moved_site(&self, instruction: &DecodedInstruction, role: Role) -> Option<Site> {
        let DecodedInstruction { offset, can_be_probed, effects, .. } = *instruction;
        let is_safe = can_be_probed && (self.rules.may_probe_calls || !effects.is_call);
        if effects.trap != Trap::Emulated || !is_safe {
            return None;
        } else if role == Role::Sample {
            return Some(Site::on(instruction, role));
        }
        let (by_frame_pointer, distance) =
            self.cfi().entry_stack_pointer_at(offset, self.architecture)?;
        let cookie = Cookie::with_frame(effects.trap, by_frame_pointer, distance);
        (self.rules.has_cookies || cookie == Cookie::of(effects.trap))
            .then_some(Site { cookie, ..Site::on(instruction, role) })
    }

    /// A site at the entry of each copy of a function.
    pub fn entries(&self, name: &str, role: Role) -> Result<Vec<Site>> {
        let site = |function: Function| {
            // Go pads its functions, and on aarch64 keeps constants in the padding, so they are not
            // decoded.
            if self.binary.is_go() {
                let code = self.binary.bytes().get(function.extent.start as usize..).unwrap_or(&[]);
                let skipped = go::stack_check_len(self.architecture, code);
                let trap = go::trap_of(self.architecture, &code[skipped as usize..]);
                return Ok(Site::at(function.extent.start + skipped, role, trap));
            }
            let body = self.decode(&function.extent)?;
            let plain = Site::on(Self::entry_of(&body)?, role);
            let mut prologue = self.prologue(&body, &body.targets().collect()).iter();
            Ok(prologue.find_map(|it| self.moved_site(it, role)).unwrap_or(plain))
        };
        self.functions(name)?.into_iter().filter(|it| !it.is_cold_part).map(site).collect()
    }

    /// The sites that are hit when a C++ exception is caught.
    pub fn catch_sites(&self) -> Vec<Site> {
        self.entries(CATCH, Role::Catch).unwrap_or_default()
    }

    /// The site at which a program's dynamic linker, or its own start-up code, has done its work.
    pub fn program_start(&self) -> Option<Site> {
        let main = self.entries("main", Role::Hold).ok().and_then(|sites| sites.first().copied());
        let entry_point = || self.binary.offset_of(self.binary.elf()?.entry());
        let is_dynamic = self.binary.has_section(".interp");
        main.filter(|_| !is_dynamic)
            .or_else(|| Some(Site::at(entry_point()?, Role::Hold, Trap::Stepped)))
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
}
