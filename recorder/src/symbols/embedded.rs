//! The symbols, lines and code of one binary that are embedded in the recording. Like a binary,
//! this is untrusted input: it is only relied on to give names.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::dwarf::{FunctionScope, SourceLine};
use super::jit::JitTable;
use super::range_map::RangeMap;
use super::table::{MAX_ALIASES, MAX_NESTED_SYMBOLS, NameBuffer};
use crate::format::names::{Property, TextNumber};

/// Roughly the memory that a fact takes, not counting its strings.
const FACT_BYTES: usize = 96;

/// One of a group of symbols that start at the same offset.
#[derive(Clone, Copy)]
pub struct Alias {
    pub end: u64,
    /// An offset into [`Embedded::text`].
    pub name: u32,
}

#[derive(Clone)]
struct Line {
    file: Rc<str>,
    number: u32,
}

impl From<&Line> for SourceLine {
    fn from(line: &Line) -> Self {
        Self { file: String::from(&*line.file), line: line.number }
    }
}

/// A [`FunctionScope`] whose strings are shared.
struct StoredScope {
    function: Option<Rc<[u8]>>,
    line: Option<Line>,
}

/// The machine code of one function. See [`Property::MachineCode`].
pub struct EmbeddedCode {
    pub address: u64,
    pub machine: u16,
    pub bytes: Vec<u8>,
}

/// The [`Property`]s of one binary, indexed for lookup.
#[derive(Default)]
pub struct Embedded {
    /// Groups of symbols, by the offset at which they start.
    symbols: BTreeMap<u64, Vec<Alias>>,
    pub text: NameBuffer,
    pub compiled: JitTable,
    /// The ranges that have no symbol, each with the range of its function if that is known.
    pub nameless: RangeMap<Option<Range<u64>>>,
    /// See [`Property::EntryPoint`].
    pub entry_points: HashSet<u64>,
    /// Return addresses that do not follow a call instruction.
    pub after_no_call: HashSet<u64>,
    pub had_debug_info: bool,
    pub is_archived: bool,
    /// The strings that other facts refer to by number: as bytes, and as UTF-8 for use as a path.
    texts: HashMap<TextNumber, (Rc<[u8]>, Rc<str>)>,
    lines: RangeMap<Line>,
    scopes: HashMap<u64, Vec<StoredScope>>,
    /// The text of source lines, by file and line number.
    sources: HashMap<Rc<str>, HashMap<u32, Vec<u8>>>,
    /// Machine code, by the function's range of offsets.
    pub code: HashMap<Range<u64>, EmbeddedCode>,
}

impl Embedded {
    /// Stores a fact, and returns about how much memory it takes.
    pub fn add(&mut self, range: Range<u64>, fact: Property) -> usize {
        let mut bytes = 0;
        match fact {
            Property::Symbol { name } => return self.add_symbol(range, name),
            Property::JitFunction { function, name, since } => {
                self.compiled.add(range, function, name, since);
                bytes = name.len();
            }
            Property::NamelessFunction => self.nameless.insert(range.clone(), Some(range)),
            Property::Nameless => self.nameless.insert(range, None),
            Property::EntryPoint => _ = self.entry_points.insert(range.start),
            Property::AfterNoCall => _ = self.after_no_call.insert(range.start),
            Property::DebugInfo => self.had_debug_info = true,
            Property::Archived => self.is_archived = true,
            Property::Text { number, text } => {
                let as_name = Rc::<str>::from(String::from_utf8_lossy(text));
                bytes = text.len() + as_name.len();
                self.texts.insert(number, (text.into(), as_name));
            }
            Property::Line { file, line } => {
                if let Some(line) = self.line(file, line) {
                    self.lines.insert(range, line);
                }
            }
            Property::InlineFrames(scopes) => {
                let scopes = Vec::from_iter(scopes.iter().map(|numbers| {
                    let [name, file, line] = numbers.map(u32::from_le_bytes);
                    let function = self.texts.get(&name).map(|text| Rc::clone(&text.0));
                    StoredScope { function, line: self.line(file, line) }
                }));
                bytes = size_of_val(&scopes[..]);
                self.scopes.insert(range.start, scopes);
            }
            Property::Source { file, line, text } => {
                if let Some(Line { file, number }) = self.line(file, line) {
                    self.sources.entry(file).or_default().insert(number, text.into());
                    bytes = text.len();
                }
            }
            Property::MachineCode { address, machine, skipped, bytes: more } => {
                let code = self.code.entry(range).or_insert(EmbeddedCode {
                    address,
                    machine,
                    bytes: Vec::new(),
                });
                if code.bytes.len() == skipped as usize {
                    code.bytes.extend_from_slice(more);
                    bytes = more.len();
                }
            }
        }
        FACT_BYTES + bytes
    }

    /// Ignores duplicates, since a long recording repeats the names of a binary that is mapped
    /// again.
    fn add_symbol(&mut self, range: Range<u64>, name: &[u8]) -> usize {
        let group = self.symbols.entry(range.start).or_default();
        let is_same = |alias: &Alias| alias.end == range.end && self.text.get(alias.name) == name;
        if group.len() == MAX_ALIASES || group.iter().any(is_same) {
            return 0;
        }
        group.push(Alias { end: range.end, name: self.text.add(name) });
        FACT_BYTES + name.len()
    }

    fn line(&self, file: TextNumber, number: u32) -> Option<Line> {
        Some(Line { file: Rc::clone(&self.texts.get(&file)?.1), number })
    }

    /// Like [`super::table::SymbolTable::find_all`]. Returns each symbol with its start.
    pub fn symbols_at(&self, offset: u64) -> impl Iterator<Item = (u64, Alias)> {
        let groups = self.symbols.range(..=offset).rev().take(MAX_NESTED_SYMBOLS);
        groups
            .filter(move |(_, group)| group.iter().any(|alias| offset < alias.end))
            .flat_map(|(&start, group)| group.iter().map(move |&alias| (start, alias)))
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        let compiled = self.compiled.pieces.iter().map(|(_, it)| self.compiled.text.get(it.name));
        self.symbols.values().flatten().map(|alias| self.text.get(alias.name)).chain(compiled)
    }

    pub fn line_at(&self, offset: u64) -> Option<SourceLine> {
        Some(self.lines.at(offset)?.1.into())
    }

    pub fn scopes_at(&self, offset: u64) -> Option<Vec<FunctionScope>> {
        let scope = |StoredScope { function, line }: &StoredScope| FunctionScope {
            function: function.as_deref().map(Vec::from),
            line: line.as_ref().map(SourceLine::from),
        };
        Some(self.scopes.get(&offset)?.iter().map(scope).collect())
    }

    pub fn source(&self, line: &SourceLine) -> Option<&[u8]> {
        Some(self.sources.get(line.file.as_str())?.get(&line.line)?)
    }
}
