//! What the recording itself says of a binary. It is trusted as far as a binary is: to give names.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::dwarf::{Scope, SourceLine};
use super::jit::JitTable;
use super::pieces::Pieces;
use super::table::{MAX_ALIASES, MAX_NESTED_SYMBOLS, Text};
use crate::format::names::{Fact, TextNumber};

/// About what a fact takes besides its texts.
const FACT_BYTES: usize = 96;

/// A symbol, which starts where its group does.
#[derive(Clone, Copy)]
pub struct Alias {
    pub end: u64,
    /// In [`Embedded::text`].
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

struct Activation {
    function: Option<Rc<[u8]>>,
    line: Option<Line>,
}

pub struct Code {
    pub address: u64,
    pub machine: u16,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Embedded {
    symbols: BTreeMap<u64, Vec<Alias>>,
    pub text: Text,
    pub compiled: JitTable,
    /// For each, where its function starts, if that is known.
    pub nameless: Pieces<Option<Range<u64>>>,
    pub entry_points: HashSet<u64>,
    pub after_no_call: HashSet<u64>,
    pub had_debug_info: bool,
    pub is_archived: bool,
    /// Each as it is, and as a file's name.
    texts: HashMap<TextNumber, (Rc<[u8]>, Rc<str>)>,
    lines: Pieces<Line>,
    scopes: HashMap<u64, Vec<Activation>>,
    /// By file and line.
    sources: HashMap<Rc<str>, HashMap<u32, Vec<u8>>>,
    /// By function.
    pub code: HashMap<Range<u64>, Code>,
}

impl Embedded {
    /// Returns about how much memory that takes.
    pub fn add(&mut self, range: Range<u64>, fact: Fact) -> usize {
        let mut bytes = 0;
        match fact {
            Fact::Symbol { name } => return self.add_symbol(range, name),
            Fact::Compiled { function, name, since } => {
                self.compiled.add(range, function, name, since);
                bytes = name.len();
            }
            Fact::NamelessFunction => self.nameless.cover(range.clone(), Some(range)),
            Fact::Nameless => self.nameless.cover(range, None),
            Fact::EntryPoint => _ = self.entry_points.insert(range.start),
            Fact::AfterNoCall => _ = self.after_no_call.insert(range.start),
            Fact::DebugInfo => self.had_debug_info = true,
            Fact::Archived => self.is_archived = true,
            Fact::Text { number, text } => {
                let as_name = Rc::<str>::from(String::from_utf8_lossy(text));
                bytes = text.len() + as_name.len();
                self.texts.insert(number, (text.into(), as_name));
            }
            Fact::Line { file, line } => {
                if let Some(line) = self.line(file, line) {
                    self.lines.cover(range, line);
                }
            }
            Fact::Scopes(scopes) => {
                let scopes = Vec::from_iter(scopes.iter().map(|numbers| {
                    let [name, file, line] = numbers.map(u32::from_le_bytes);
                    let function = self.texts.get(&name).map(|text| Rc::clone(&text.0));
                    Activation { function, line: self.line(file, line) }
                }));
                bytes = size_of_val(&scopes[..]);
                self.scopes.insert(range.start, scopes);
            }
            Fact::Source { file, line, text } => {
                if let Some(Line { file, number }) = self.line(file, line) {
                    self.sources.entry(file).or_default().insert(number, text.into());
                    bytes = text.len();
                }
            }
            Fact::Code { address, machine, skipped, bytes: more } => {
                let code =
                    self.code.entry(range).or_insert(Code { address, machine, bytes: Vec::new() });
                if code.bytes.len() == skipped as usize {
                    code.bytes.extend_from_slice(more);
                    bytes = more.len();
                }
            }
        }
        FACT_BYTES + bytes
    }

    /// A long recording repeats the names of a binary that comes back.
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

    /// As [`super::table::SymbolTable::find_all`], each with its start.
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

    pub fn scopes_at(&self, offset: u64) -> Option<Vec<Scope>> {
        let scope = |Activation { function, line }: &Activation| Scope {
            function: function.as_deref().map(Vec::from),
            line: line.as_ref().map(SourceLine::from),
        };
        Some(self.scopes.get(&offset)?.iter().map(scope).collect())
    }

    pub fn source(&self, line: &SourceLine) -> Option<&[u8]> {
        Some(self.sources.get(line.file.as_str())?.get(&line.line)?)
    }
}
