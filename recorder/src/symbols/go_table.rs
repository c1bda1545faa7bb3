//! Reads Go's function table (`pclntab`), which the runtime uses for its own stack traces, and
//! which stripping leaves in. It has every function's name, lines, inlined calls and frame sizes.
//! Go 1.18 and later are supported.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use memchr::memmem;
use object::{Object, ObjectSection};

use super::dwarf::{FunctionScope, SourceLine};
use super::image::Image;
use super::table::name_at;

/// In a position-independent binary, the table is among the relocated data.
const SECTIONS: [&str; 3] = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
/// The bytes of the header that follow its first byte, which gives the version.
const MAGIC: &[u8] = b"\xff\xff\xff\0\0";
const MAX_INLINE_DEPTH: usize = 256;

/// Offsets into a function's record (`runtime._func`).
mod field {
    pub const NAME: usize = 4;
    pub const FRAME_SIZES: usize = 16;
    pub const FILES: usize = 20;
    pub const LINES: usize = 24;
    pub const TABLE_COUNT: usize = 28;
    pub const UNIT: usize = 32;
    /// See [`super::Layout::has_start_lines`].
    pub const START_LINE: usize = 36;
}

/// The index of the pcdata table that gives the inlined call at each address of a function.
const INLINE_TABLE: usize = 2;
/// The index of the funcdata entry that lists a function's inlined calls.
const INLINE_DATA: usize = 3;
/// The word of `runtime.moduledata` that holds the address at which the code starts.
const TEXT_WORD: usize = 22;
/// The words of `runtime.moduledata` that may hold the base address of the funcdata (`gofunc`).
/// Which one does depends on the Go version.
const DATA_WORDS: Range<usize> = 38..48;

/// The sizes and offsets that differ between versions.
#[derive(Clone, Copy)]
struct Layout {
    /// The size of a function's record, without the pcdata and funcdata offsets that follow it.
    record_bytes: usize,
    /// The size of an inlined call's record.
    call_bytes: usize,
    /// The offset of the name in an inlined call's record. The call site is the next field.
    call_name: usize,
    /// Whether a function's record has the line of its declaration, and a call's has it after the site.
    has_start_lines: bool,
}

/// `header`, and the fields from `names` on, are offsets in the image.
pub struct GoTable {
    image: Arc<Image>,
    layout: Layout,
    instruction_bytes: u64,
    word_bytes: usize,
    header: usize,
    count: usize,
    text_start: u64,
    /// `funcnametab`: the functions' names.
    names: usize,
    /// `cutab`: for each file of each compilation unit, an offset into `files`.
    units: usize,
    /// `filetab`: the paths of the source files.
    files: usize,
    /// `pctab`: the tables that map addresses to values, such as line numbers.
    values: usize,
    /// `functab`: each function's start and the offset of its record, in address order.
    index: usize,
    function_data: OnceCell<Option<usize>>,
}

#[derive(Clone)]
pub struct Function {
    pub addresses: Range<u64>,
    /// An offset into [`GoTable::names`].
    pub name: u32,
    /// The offset of the function's record in the image.
    record: usize,
}

/// An inlined call.
struct Call {
    name: u32,
    /// An address that lies in the caller, at the call's line.
    site: u64,
    /// Only with [`Layout::has_start_lines`].
    start_line: u32,
}

impl GoTable {
    pub fn find(image: &Arc<Image>) -> Option<Self> {
        let elf = image.elf().filter(|elf| elf.is_little_endian() && image.is_go())?;
        let section = SECTIONS.into_iter().find_map(|name| elf.section_by_name(name))?;
        let start = section.file_range()?.0 as usize;
        let magics = memmem::find_iter(section.data().ok()?, MAGIC).filter(|at| at % 4 == 1);
        let mut table = magics.into_iter().find_map(|at| Self::at(image, start + at - 1))?;
        let in_module = || table.pointer(table.module_data()? + TEXT_WORD * table.word_bytes);
        table.text_start =
            table.pointer(table.header + 8 + 2 * table.word_bytes).or_else(in_module)?;
        Some(table)
    }

    /// Parses the table whose header is at this offset. The caller must set `text_start`.
    fn at(image: &Arc<Image>, header: usize) -> Option<Self> {
        let bytes = image.bytes();
        let &[version, .., instruction_bytes @ (1 | 2 | 4), word_bytes @ (4 | 8)] =
            bytes.get(header..)?.first_chunk::<8>()?
        else {
            return None;
        };
        let layout = match version {
            0xf0 => {
                Layout { record_bytes: 40, call_bytes: 20, call_name: 12, has_start_lines: false }
            }
            0xf1 => {
                Layout { record_bytes: 44, call_bytes: 16, call_name: 4, has_start_lines: true }
            }
            _ => return None,
        };
        let word_bytes = usize::from(word_bytes);
        let word = |number: usize| {
            let value = read_word(bytes, header + 8 + number * word_bytes, word_bytes)?;
            usize::try_from(value).ok().filter(|value| (1..bytes.len()).contains(value))
        };
        let part = |number| Some(header + word(number)?).filter(|&start| start < bytes.len());
        let count = word(0)?;
        let index = part(7)?;
        (count < (bytes.len() - index) / 8).then_some(Self {
            image: Arc::clone(image),
            layout,
            instruction_bytes: instruction_bytes.into(),
            word_bytes,
            header,
            count,
            text_start: 0,
            names: part(3)?,
            units: part(4)?,
            files: part(5)?,
            values: part(6)?,
            index,
            function_data: OnceCell::new(),
        })
    }

    fn number(&self, offset: usize) -> Option<u32> {
        read_word(self.image.bytes(), offset, 4).map(|number| number as u32)
    }

    /// Reads a pointer. Some linkers store zero, and put the address only in a dynamic relocation.
    fn pointer(&self, offset: usize) -> Option<u64> {
        let stored = read_word(self.image.bytes(), offset, self.word_bytes).filter(|&it| it != 0);
        stored.or_else(|| {
            let address = self.image.address_of(offset as u64)?;
            let elf = self.image.elf()?;
            Some(elf.dynamic_relocations()?.find(|(at, _)| *at == address)?.1.addend() as u64)
        })
    }

    /// Finds the offset of `runtime.moduledata`, which starts with pointers to the table's header
    /// and to its names.
    fn module_data(&self) -> Option<usize> {
        const MAX_TRIES: usize = 16;
        let address_of = |offset: usize| self.image.address_of(offset as u64);
        let header = address_of(self.header)?;
        let names = address_of(self.names)?;
        let elf = self.image.elf()?;
        let needle = &header.to_le_bytes()[..self.word_bytes];
        let stored = [".go.module", ".noptrdata"].into_iter().filter_map(|name| {
            let section = elf.section_by_name(name)?;
            let start = section.file_range()?.0 as usize;
            let data = section.data().ok()?;
            Some(memmem::find_iter(data, needle).map(move |at| start + at))
        });
        let relocated = (elf.dynamic_relocations().into_iter().flatten())
            .filter(|(_, relocation)| relocation.addend() as u64 == header)
            .filter_map(|(at, _)| self.offset_of(at));
        let mut candidates = stored.flatten().chain(relocated).take(MAX_TRIES);
        candidates.find(|offset| self.pointer(offset + self.word_bytes) == Some(names))
    }

    fn offset_of(&self, address: u64) -> Option<usize> {
        usize::try_from(self.image.offset_of(address)?)
            .ok()
            .filter(|&at| at < self.image.bytes().len())
    }

    /// Finds the offset of the funcdata. Of the pointers in [`DATA_WORDS`], it picks the one with
    /// which the inlined calls of the first functions have valid names.
    fn function_data(&self) -> Option<usize> {
        const CHECKED: usize = 32;
        *self.function_data.get_or_init(|| {
            let module_data = self.module_data()?;
            let with_calls = self.functions().filter(|it| self.calls_offset(it).is_some());
            let checked = Vec::from_iter(with_calls.take(CHECKED));
            let starts_name = |call: &Call| {
                let before = (self.names + call.name as usize).wrapping_sub(1);
                call.name == 0 || before < self.units && self.image.bytes()[before] == 0
            };
            // The first name has the offset 0, but so would every call that is read from zeros.
            let has_valid_names = |&data: &usize| {
                let calls = checked.iter().map(|function| self.call_in(data, function, 0));
                Option::<Vec<_>>::from_iter(calls).is_some_and(|calls| {
                    calls.iter().all(starts_name) && calls.iter().any(|call| call.name > 0)
                })
            };
            DATA_WORDS
                .filter_map(|word| {
                    self.offset_of(self.pointer(module_data + word * self.word_bytes)?)
                })
                .find(has_valid_names)
        })
    }

    /// Where in the image the functions' names are.
    pub fn names(&self) -> Range<usize> {
        self.names..self.units.max(self.names)
    }

    fn name(&self, offset: u32) -> &[u8] {
        name_at(&self.image.bytes()[self.names()], offset)
    }

    fn start_of(&self, number: usize) -> Option<u64> {
        self.text_start.checked_add(self.number(self.index + 8 * number)?.into())
    }

    fn function(&self, number: usize) -> Option<Function> {
        let record = self.index + self.number(self.index + 8 * number + 4)? as usize;
        let addresses = self.start_of(number)?..self.start_of(number + 1)?;
        Some(Function { addresses, name: self.number(record + field::NAME)?, record })
    }

    /// The count that the header claims. [`Self::functions`] may yield fewer.
    pub fn function_count(&self) -> usize {
        self.count
    }

    /// The functions in address order. Stops at the first that is out of order or outside the file.
    pub fn functions(&self) -> impl Iterator<Item = Function> {
        let end = self.text_start.saturating_add(self.image.bytes().len() as u64);
        let is_valid = move |it: &Function| (it.addresses.start..=end).contains(&it.addresses.end);
        (0..self.count).map_while(move |number| self.function(number).filter(is_valid))
    }

    pub fn function_at(&self, address: u64) -> Option<Function> {
        let mut low = 0;
        let mut high = self.count;
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.start_of(middle)? <= address {
                low = middle;
            } else {
                high = middle;
            }
        }
        self.function(low).filter(|function| function.addresses.contains(&address))
    }

    /// Decodes one of a function's pc-value tables into ranges of addresses and their values.
    /// `field` is the position, in the function's record, of that table's offset.
    fn runs(&self, function: &Function, field: usize) -> impl Iterator<Item = (Range<u64>, i32)> {
        let offset = self.number(function.record + field).filter(|&offset| offset != 0);
        let rest =
            offset.and_then(|offset| self.image.bytes().get(self.values + offset as usize..));
        let mut rest = rest.unwrap_or_default();
        let mut value = -1i32;
        let Range { start: first, end: last } = function.addresses;
        let mut end = first;
        std::iter::from_fn(move || {
            let change =
                take_varint(&mut rest).filter(|&it| (it != 0 || end == first) && end < last)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let len =
                u64::from(take_varint(&mut rest).filter(|&len| len > 0)?) * self.instruction_bytes;
            let start = end;
            end = start.saturating_add(len).min(last);
            Some((start..end, value))
        })
    }

    fn value_at(&self, function: &Function, field: usize, address: u64) -> Option<u32> {
        self.runs(function, field).find(|(run, _)| run.contains(&address))?.1.try_into().ok()
    }

    /// By how much the function has moved the stack pointer when it gets to an address.
    pub fn frame_bytes(&self, address: u64) -> Option<u32> {
        self.value_at(&self.function_at(address)?, field::FRAME_SIZES, address)
    }

    pub fn line(&self, address: u64) -> Option<SourceLine> {
        self.line_in(&self.function_at(address)?, address)
    }

    fn line_in(&self, function: &Function, address: u64) -> Option<SourceLine> {
        let unit = self.number(function.record + field::UNIT)? as usize;
        let file = unit + self.value_at(function, field::FILES, address)? as usize;
        let name = name_at(&self.image.bytes()[self.files..], self.number(self.units + 4 * file)?);
        if name.is_empty() {
            return None;
        }
        let line = self.value_at(function, field::LINES, address)?;
        Some(SourceLine { file: String::from_utf8_lossy(name).into(), line })
    }

    /// The offset, within the funcdata, of the function's list of inlined calls.
    fn calls_offset(&self, function: &Function) -> Option<usize> {
        let end = function.record + self.layout.record_bytes;
        let tables = self.number(function.record + field::TABLE_COUNT)? as usize;
        let data = usize::from(*self.image.bytes().get(end - 1)?);
        let offset = self.number(end + 4 * (tables + INLINE_DATA))?;
        (tables > INLINE_TABLE && data > INLINE_DATA && offset != u32::MAX)
            .then_some(offset as usize)
    }

    /// Reads entry `number` of a function's inlined calls, given that the funcdata is at `data`.
    fn call_in(&self, data: usize, function: &Function, number: usize) -> Option<Call> {
        let Layout { call_bytes, call_name, .. } = self.layout;
        let name = data + self.calls_offset(function)? + number * call_bytes + call_name;
        let site = function.addresses.start.checked_add(self.number(name + 4)?.into())?;
        let start_line = self.number(name + 8).unwrap_or(0);
        function.addresses.contains(&site).then_some(Call {
            name: self.number(name)?,
            site,
            start_line,
        })
    }

    /// The ranges of a function that are inlined code, each with the number of its innermost call.
    fn inlined_runs(&self, function: &Function) -> Vec<(Range<u64>, usize)> {
        if self.calls_offset(function).is_none() {
            return Vec::new();
        }
        let runs = self.runs(function, self.layout.record_bytes + 4 * INLINE_TABLE);
        runs.filter_map(|(run, number)| Some((run, number.try_into().ok()?))).collect()
    }

    /// The inlined calls at an address, innermost first. `runs` is from [`Self::inlined_runs`].
    fn calls_at(
        &self,
        function: &Function,
        runs: &[(Range<u64>, usize)],
        address: u64,
    ) -> impl Iterator<Item = Call> {
        let call_at = move |address: u64| {
            let (run, number) = runs.get(runs.partition_point(|(run, _)| run.end <= address))?;
            if !run.contains(&address) {
                return None;
            }
            self.call_in(self.function_data()?, function, *number)
        };
        std::iter::successors(call_at(address), move |call| call_at(call.site))
            .take(MAX_INLINE_DEPTH)
    }

    /// The functions that are active at an address, innermost first.
    pub fn scopes(&self, mut address: u64) -> Vec<FunctionScope> {
        let Some(function) = self.function_at(address) else { return Vec::new() };
        let runs = self.inlined_runs(&function);
        let outermost = Call { name: function.name, site: 0, start_line: 0 };
        let calls = self.calls_at(&function, &runs, address).chain([outermost]);
        let scope = |call: Call| {
            let line = self.line_in(&function, address);
            // The next scope is the caller, whose line is that of this call's site.
            address = call.site;
            FunctionScope { function: Some(self.name(call.name).into()), line }
        };
        calls.map(scope).collect()
    }

    /// The line at which each function of [`Self::scopes`] is declared. `None` before Go 1.20.
    pub fn start_lines(&self, address: u64) -> Option<Vec<u32>> {
        let function = self.function_at(address).filter(|_| self.layout.has_start_lines)?;
        let runs = self.inlined_runs(&function);
        let inlined = self.calls_at(&function, &runs, address).map(|call| call.start_line);
        Some(inlined.chain([self.number(function.record + field::START_LINE)?]).collect())
    }

    /// Like [`super::inlined::find`], for a binary without DWARF.
    pub fn inlined<T: Copy>(
        &self,
        clues: &[&str],
        max_copies: usize,
        mut choose: impl FnMut(&[u8]) -> Option<T>,
    ) -> Vec<(Range<u64>, T)> {
        let names = &self.image.bytes()[self.names()];
        let has_clue = clues.iter().any(|clue| memmem::find(names, clue.as_bytes()).is_some());
        if !has_clue {
            return Vec::new();
        }
        let mut found = Vec::new();
        let mut chosen = HashMap::default();
        for function in self.functions() {
            let runs = self.inlined_runs(&function);
            for (run, _) in &runs {
                if found.len() >= max_copies {
                    return found;
                }
                let mut seen = Vec::new();
                for Call { name, .. } in self.calls_at(&function, &runs, run.start) {
                    let value = *chosen.entry(name).or_insert_with(|| choose(self.name(name)));
                    if let Some(value) = value
                        && !seen.contains(&name)
                    {
                        seen.push(name);
                        found.push((run.clone(), value));
                    }
                }
            }
        }
        found
    }
}

fn read_word(bytes: &[u8], offset: usize, len: usize) -> Option<u64> {
    let mut word = [0; 8];
    word[..len].copy_from_slice(bytes.get(offset..)?.get(..len)?);
    Some(u64::from_le_bytes(word))
}

fn take_varint(rest: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in (0..u32::BITS).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
