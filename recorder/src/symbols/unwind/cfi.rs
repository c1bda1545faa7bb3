//! Finds the unwind rule for an address in a binary: in its `.eh_frame` or `.debug_frame`, or
//! failing that from its code.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use addr2line::gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice,
    FrameDescriptionEntry, LittleEndian, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, Vendor,
};
use object::{Object, ObjectSection};
use recorder_common::kernel;

use super::rule::{Architecture, Formula, Kind, REGISTERS, Recovery, Rule};
use super::{go, patterns, simulate};
use crate::symbols::budget::Lease;
use crate::symbols::go_table::GoTable;
use crate::symbols::image::Image;
use crate::symbols::jit::Runtime;
use crate::symbols::section::Section;

/// The dynamic linker's entry code has no unwind information, and is at most this long.
const ENTRY_CODE_BYTES: u64 = 0x60;
/// The limit on a DWARF expression, since each rule keeps a copy. Real expressions have a few dozen
/// bytes at most.
const MAX_EXPRESSION_BYTES: usize = 256;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// The start address of each function and the offset of its FDE, sorted by address.
type Index = OnceCell<(Vec<(u64, usize)>, Lease)>;

/// Where a loaded section lies.
#[derive(Default)]
struct Extent {
    address: u64,
    in_file: Range<usize>,
}

/// The call frame information of one binary.
pub struct Cfi {
    binary: Arc<Image>,
    debug: Option<Arc<Image>>,
    eh_frame: Extent,
    /// `.eh_frame_hdr`.
    header: Extent,
    /// The PLT sections.
    stubs: Vec<Extent>,
    /// The ELF entry point.
    entry: u64,
    is_go: bool,
    is_node: OnceCell<bool>,
    go_table: OnceCell<Option<GoTable>>,
    vendor: Vendor,
    /// Used if `.eh_frame_hdr` has no search table, as is common in static binaries.
    eh_index: Index,
    debug_frame: OnceCell<Section>,
    debug_index: Index,
}

impl Cfi {
    pub fn new(binary: Arc<Image>, debug: Option<Arc<Image>>) -> Self {
        let elf = binary.elf().filter(|elf| elf.is_64() && elf.is_little_endian());
        let section = |name| {
            let section = elf.as_ref()?.section_by_name(name)?;
            let (offset, len) = section.file_range()?;
            Some(Extent {
                address: section.address(),
                in_file: offset as usize..offset.checked_add(len)? as usize,
            })
        };
        let eh_frame = section(".eh_frame").unwrap_or_default();
        let header = section(".eh_frame_hdr").unwrap_or_default();
        let stubs =
            [".plt", ".plt.sec", ".plt.got", ".iplt"].into_iter().filter_map(section).collect();
        let entry = elf.as_ref().map_or(0, Object::entry);
        let is_go = binary.is_go();
        let is_arm = elf.is_some_and(|elf| elf.architecture() == object::Architecture::Aarch64);
        let vendor = if is_arm { Vendor::AArch64 } else { Vendor::Default };
        Self {
            binary,
            debug,
            eh_frame,
            header,
            stubs,
            entry,
            is_go,
            is_node: OnceCell::new(),
            go_table: OnceCell::new(),
            vendor,
            eh_index: Index::new(),
            debug_frame: OnceCell::new(),
            debug_index: Index::new(),
        }
    }

    /// The rule at a file offset. If `is_interrupted`, `offset` is the start of an instruction, and
    /// otherwise the last byte of a call. `function` looks up the name and start of the symbol
    /// there, which is expensive.
    pub(super) fn rule<'a>(
        &self,
        offset: u64,
        architecture: &Architecture,
        is_interrupted: bool,
        function: impl FnOnce() -> Option<(&'a [u8], u64)>,
    ) -> Option<Rule> {
        let address = self.binary.address_of(offset)?;
        let code = Some(self.binary.bytes()).filter(|code| offset < code.len() as u64)?;
        let next = offset as usize + usize::from(!is_interrupted);
        if patterns::ends_coroutine(code, next) {
            return Some(Rule::outermost(architecture));
        }
        if let Some(rule) = self.with_eh_entry(address, translate) {
            return rule;
        }
        if self.stubs.iter().any(|stubs| stubs.in_file.contains(&(offset as usize))) {
            Some(Rule::stub(architecture))
        } else if let Some(rule) = patterns::signal_return(architecture, code, next) {
            Some(rule)
        } else if self.is_go_code(address) {
            let name = function().map_or(&[][..], |(name, _)| name);
            let by_table =
                || Some(go::with_frame(architecture, self.go_table()?.frame_bytes(address)?));
            let described = self.in_debug_frame(address).or_else(by_table);
            Some(go::rule(architecture, described, is_interrupted, name))
        } else if self.entry != 0 && address.wrapping_sub(self.entry) < ENTRY_CODE_BYTES {
            Some(Rule::outermost(architecture))
        } else if !is_interrupted
            && *self.is_node.get_or_init(|| Runtime::of_image(&self.binary) == Some(Runtime::Node))
        {
            // V8's built-in functions have no tables, and their code misleads a simulation.
            Some(Rule::frame_pointer(architecture, Kind::Guess))
        } else {
            let starts_thread = || patterns::is_in_musl_start(architecture, code, next);
            (self.in_debug_frame(address))
                .or_else(|| simulate::rule(architecture, code, next, is_interrupted))
                .or_else(|| starts_thread().then(|| Rule::outermost(architecture)))
                .or_else(|| {
                    simulate::rule_from_start(architecture, code, function()?.1 as usize, next)
                })
        }
    }

    /// Whether the function at an offset ends its thread instead of returning, as do the C
    /// library's callers of `main` and of a thread's function. Those may have no symbol.
    pub(super) fn ends_thread(&self, offset: u64, architecture: &Architecture) -> bool {
        let code = |function: Range<u64>| {
            self.binary.bytes().get(function.start as usize..function.end as usize)
        };
        let function = self.function_at(offset).and_then(code);
        function.is_some_and(|code| patterns::has_thread_exit(architecture, code))
    }

    /// Whether `offset` is just after the system call in glibc's `clone` or `clone3` for x86-64.
    /// Unlike in `fork`, no FDE covers that place, since the new thread has another stack.
    pub(super) fn follows_clone(&self, offset: u64) -> bool {
        let before = self.binary.bytes().get(..offset as usize).unwrap_or_default();
        // mov $NUMBER, %eax; syscall
        matches!(
            before,
            [.., 0xb8, 0x38, 0, 0, 0, 0x0f, 0x05] | [.., 0xb8, 0xb3, 1, 0, 0, 0x0f, 0x05]
        ) && self.function_at(offset).is_none()
    }

    /// The file offsets of the function that contains `offset`, according to its FDE in
    /// `.eh_frame`.
    pub fn function_at(&self, offset: u64) -> Option<Range<u64>> {
        let address = self.binary.address_of(offset)?;
        let extent = |entry: &FrameDescriptionEntry<Slice>| {
            let start = self.binary.offset_of(entry.initial_address())?;
            Some(start..start.checked_add(entry.len())?).filter(|range| range.contains(&offset))
        };
        self.with_eh_entry(address, |_, _, entry, _| extent(entry))?
    }

    /// Whether `.eh_frame` shows that the function has more than its return address on the stack at
    /// this instruction.
    pub fn has_frame_at(&self, offset: u64, kind: kernel::Architecture) -> bool {
        let bare =
            Formula::FromRegister(Architecture::of(kind).stack_pointer, kind.choose(8, 0) as i64);
        self.frame_at(offset).is_some_and(|frame| frame != bare)
    }

    /// How `.eh_frame` gives the stack pointer of a function's first instruction at this one: whether
    /// by the frame pointer instead of the stack pointer, and how far above it.
    pub fn entry_stack_pointer_at(
        &self,
        offset: u64,
        kind: kernel::Architecture,
    ) -> Option<(bool, u32)> {
        let Formula::FromRegister(register, distance) = self.frame_at(offset)? else { return None };
        let Architecture { stack_pointer, frame_pointer, .. } = *Architecture::of(kind);
        let distance = distance.checked_sub(kind.choose(8, 0) as i64)?.try_into().ok()?;
        [stack_pointer, frame_pointer]
            .contains(&register)
            .then_some((register == frame_pointer, distance))
    }

    fn frame_at(&self, offset: u64) -> Option<Formula> {
        Some(self.with_eh_entry(self.binary.address_of(offset)?, translate)??.frame)
    }

    fn go_table(&self) -> Option<&GoTable> {
        self.go_table.get_or_init(|| GoTable::find(&self.binary)).as_ref()
    }

    /// With cgo, a Go binary also contains C code, and perhaps a whole C library.
    fn is_go_code(&self, address: u64) -> bool {
        self.is_go && self.go_table().is_none_or(|table| table.function_at(address).is_some())
    }

    fn bytes(&self, section: &Extent) -> &[u8] {
        self.binary.bytes().get(section.in_file.clone()).unwrap_or_default()
    }

    /// Finds the FDE for an address in `.eh_frame`, and passes it to `read`.
    fn with_eh_entry<'a, T>(
        &'a self,
        address: u64,
        read: impl FnOnce(
            &EhFrame<Slice<'a>>,
            &BaseAddresses,
            &FrameDescriptionEntry<Slice<'a>>,
            u64,
        ) -> T,
    ) -> Option<T> {
        let bases = BaseAddresses::default()
            .set_eh_frame(self.eh_frame.address)
            .set_eh_frame_hdr(self.header.address);
        let mut section = EhFrame::new(self.bytes(&self.eh_frame), LittleEndian);
        section.set_vendor(self.vendor);
        let header = EhFrameHdr::new(self.bytes(&self.header), LittleEndian).parse(&bases, 8).ok();
        let entry = match header.as_ref().and_then(|header| header.table()) {
            Some(table) => {
                table.fde_for_address(&section, &bases, address, EhFrame::cie_from_offset).ok()?
            }
            None => indexed_entry(&section, &bases, &self.eh_index, &self.binary, address)?,
        };
        Some(read(&section, &bases, &entry, address))
    }

    fn in_debug_frame(&self, address: u64) -> Option<Rule> {
        let read = |image| Section::read(image, ".debug_frame");
        let bytes = self.debug_frame.get_or_init(|| {
            [&self.binary].into_iter().chain(&self.debug).find_map(read).unwrap_or_default()
        });
        let mut section = DebugFrame::new(bytes, LittleEndian);
        let bases = BaseAddresses::default();
        section.set_vendor(self.vendor);
        translate(
            &section,
            &bases,
            &indexed_entry(&section, &bases, &self.debug_index, &self.binary, address)?,
            address,
        )
    }
}

/// Finds the FDE for an address through `index`, which is built on first use. The index is empty if
/// it does not fit in the budget of the binary's owner.
fn indexed_entry<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    index: &Index,
    binary: &Image,
    address: u64,
) -> Option<FrameDescriptionEntry<Slice<'a>>> {
    let (index, _) = index.get_or_init(|| {
        let mut entries = section.entries(bases);
        let functions =
            std::iter::from_fn(|| entries.next().ok()?).filter_map(|entry| match entry {
                CieOrFde::Fde(partial) => partial.parse(S::cie_from_offset).ok(),
                CieOrFde::Cie(_) => None,
            });
        let account = binary.account();
        let functions = functions.take(account.room() / size_of::<(u64, usize)>() + 1);
        let mut index: Vec<_> =
            functions.map(|function| (function.initial_address(), function.offset())).collect();
        index.sort_unstable();
        let lease = account.lease(size_of_val(&index[..]));
        lease.map(|lease| (index, lease)).unwrap_or_default()
    });
    let &(_, offset) = index[..index.partition_point(|&(start, _)| start <= address)].last()?;
    section
        .fde_from_offset(bases, offset.into(), S::cie_from_offset)
        .ok()
        .filter(|entry| entry.contains(address))
}

/// Converts an FDE's row for an address to a [`Rule`].
fn translate<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    entry: &FrameDescriptionEntry<Slice<'a>>,
    address: u64,
) -> Option<Rule> {
    let mut context = UnwindContext::new();
    let row = entry.unwind_info_for_address(section, bases, &mut context, address).ok()?;
    let code = |expression: &UnwindExpression<usize>| {
        let code = expression.get(section).ok()?.0.slice();
        (code.len() <= MAX_EXPRESSION_BYTES).then(|| Formula::Expression(code.into()))
    };
    let frame = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Formula::FromRegister(register.0.try_into().ok()?, *offset)
        }
        CfaRule::Expression(expression) => code(expression)?,
    };
    let link = u8::try_from(entry.cie().return_address_register().0).ok()?;
    let mut saved = Vec::new();
    let mut return_address = Recovery::Is(Formula::FromRegister(link, 0));
    for (register, rule) in
        row.registers().filter(|(register, _)| usize::from(register.0) < REGISTERS)
    {
        let recovery = match rule {
            RegisterRule::SameValue => continue,
            RegisterRule::Offset(offset) => Recovery::SavedAt(Formula::FromFrame(*offset)),
            RegisterRule::ValOffset(offset) => Recovery::Is(Formula::FromFrame(*offset)),
            RegisterRule::Register(other) => {
                Recovery::Is(Formula::FromRegister(other.0.try_into().ok()?, 0))
            }
            RegisterRule::Expression(expression) => Recovery::SavedAt(code(expression)?),
            RegisterRule::ValExpression(expression) => Recovery::Is(code(expression)?),
            _ => Recovery::Undefined,
        };
        if register.0 == u16::from(link) {
            return_address = recovery.clone();
        }
        saved.push((register.0 as u8, recovery));
    }
    let kind = if entry.is_signal_trampoline() { Kind::Signal } else { Kind::Described };
    Some(Rule { frame, saved, return_address, kind })
}
