//! `annotate`: a function's instructions, each with its share of the function's samples.

mod listing;
mod write;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use foldhash::HashMap;

use listing::{Item, Listing};
pub use write::{write_json, write_text};

use crate::format::ledger::entry;
use crate::near_misses::NearMisses;
use crate::profile::histogram::Weight;
use crate::symbols::disassemble::Disassembler;
use crate::symbols::spelling::{plainest, spellings};
use crate::symbols::{Dso, Origin, Place, SourceFiles, SourceLine, SymbolId, Symbols};
use crate::text::printable;

/// The samples of one function.
pub struct Hits {
    pub symbol: SymbolId,
    /// The weight for each offset from the function's start and each event.
    cells: BTreeMap<(u64, usize), Weight>,
    /// The function's total weight for each event.
    pub totals: Vec<Weight>,
}

/// One line of a listing.
pub enum Row<'a> {
    Instruction {
        offset: u64,
        address: u64,
        text: String,
        line: Option<SourceLine>,
        weights: &'a [Weight],
    },
    Folded {
        offset: u64,
        bytes: u64,
    },
}

impl Hits {
    /// Every sampled function that `is_wanted` accepts, the most sampled first.
    pub fn gather(
        symbols: &Symbols,
        samples: impl Iterator<Item = (usize, Place, Weight)>,
        is_wanted: impl Fn(SymbolId) -> bool,
    ) -> Vec<Self> {
        let mut functions = HashMap::<SymbolId, Option<Self>>::default();
        for (event, place, weight) in samples {
            let Some(symbol) = symbols.symbol_at(place) else { continue };
            let new = || {
                is_wanted(symbol).then(|| Self {
                    symbol,
                    cells: BTreeMap::new(),
                    totals: Vec::new(),
                })
            };
            if let Some(hits) = functions.entry(symbol).or_insert_with(new) {
                *hits
                    .cells
                    .entry((place.offset.wrapping_sub(symbol.range().start), event))
                    .or_default() += weight;
                *entry(&mut hits.totals, event) += weight;
            }
        }
        let mut functions: Vec<_> = functions.into_values().flatten().collect();
        functions.sort_by_key(|hits| (std::cmp::Reverse(hits.samples()), hits.symbol));
        functions
    }

    fn samples(&self) -> u64 {
        self.totals.iter().map(|total| total.samples).sum()
    }

    /// Visits the rows of the function's listing. Long ranges without samples are folded, unless
    /// `full` is set.
    pub fn walk(
        &self,
        symbols: &Symbols,
        full: bool,
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let range = self.symbol.range();
        let place =
            |offset: u64| Place { dso: self.symbol.dso, offset: range.start.wrapping_add(offset) };
        let mut listing = self.listing(symbols)?;
        let start = listing.code.address;
        let mut weights = Vec::new();
        listing.walk(self.cells.keys().map(|&(offset, _)| offset as usize), full, |item| match item
        {
            Item::Folded(bytes) => {
                visit(Row::Folded { offset: bytes.start as u64, bytes: bytes.len() as u64 })
            }
            Item::Instruction { offset, instruction } => {
                let offset = offset as u64;
                weights.clear();
                weights
                    .extend((0..self.totals.len()).map(|event| {
                        self.cells.get(&(offset, event)).copied().unwrap_or_default()
                    }));
                let label = instruction
                    .target
                    .and_then(|target| label(symbols, place(target.wrapping_sub(start))));
                let text = instruction.text + &label.unwrap_or_default();
                visit(Row::Instruction {
                    offset,
                    address: start.wrapping_add(offset),
                    text,
                    line: symbols.line_at(place(offset)),
                    weights: &weights,
                })
            }
        })
    }

    fn listing(&self, symbols: &Symbols) -> Result<Listing> {
        let code = symbols
            .code_of(self.symbol)
            .with_context(|| why_no_code(symbols.dso(self.symbol.dso)))?;
        let disassembler = Disassembler::new(code.machine)
            .context("only x86 and aarch64 can be disassembled; use perf annotate")?;
        Ok(Listing { code, disassembler })
    }
}

fn why_no_code(dso: &Dso) -> String {
    let name = printable(&dso.short_name);
    match dso.description.origin {
        Origin::Jit(_) => "that function was compiled as its process ran, so its code is in no \
                           file; have its runtime print the code"
            .into(),
        Origin::Interpreted(_) => {
            "that function is interpreted, or compiled as it runs, so its code is in no file; \
             `recorder report --sort sym,srcline` shows its lines"
                .into()
        }
        Origin::Kernel => format!(
            "the code of {name} is in no file here; install the kernel's debug vmlinux, or pass --debuginfod"
        ),
        Origin::Module { .. } => {
            format!("the code of the module {name} is not read; use perf annotate")
        }
        Origin::Generated { .. } | Origin::Anonymous => {
            format!(
                "the kernel generated {name}, so its code is in no file; see `bpftool prog dump jited`"
            )
        }
        Origin::File { .. } | Origin::Vdso { .. } => format!(
            "the code of {name} is in no file here; run `recorder archive` where the recorded \
             build is, or pass --symfs or --debuginfod"
        ),
    }
}

/// Formats a source line as `file.c:12  text`, or without the text if that is unavailable.
pub fn describe_line(
    sources: &mut SourceFiles,
    symbols: &Symbols,
    function: SymbolId,
    line: &SourceLine,
) -> String {
    let text = sources.text(symbols, function.dso, line);
    let text = Vec::from_iter(text.iter().map(|&byte| if byte == b'\t' { b' ' } else { byte }));
    format!("{}  {}", printable(line.short().as_bytes()), printable(&text)).trim_end().into()
}

/// The label that follows a jump or call target, such as ` <function+0x10>`.
fn label(symbols: &Symbols, place: Place) -> Option<String> {
    let symbol = symbols.symbol_at(place)?;
    let name = printable(&symbols.name(symbol)).into_owned();
    Some(match place.offset.wrapping_sub(symbol.range().start) {
        0 => format!(" <{name}>"),
        offset => format!(" <{name}+{offset:#x}>"),
    })
}

/// Whether `name` is one of the spellings of the raw symbol name.
fn is_spelled_as(raw: &[u8], name: &str) -> bool {
    spellings(raw).iter().any(|spelling| printable(spelling) == name)
}

/// Suggests what to annotate instead, when no sampled symbol is called `name`.
fn advice(symbols: &Symbols, samples: &[(usize, Place, Weight)], name: &str) -> String {
    let mut misses = NearMisses::new(name);
    for hits in Hits::gather(symbols, samples.iter().copied(), |_| true) {
        misses.offer(&plainest(symbols.raw_name(hits.symbol)));
    }
    let is_inlined_at = |place| {
        symbols
            .scopes_at(place)
            .iter()
            .rev()
            .skip(1)
            .flat_map(|scope| &scope.function)
            .any(|raw| is_spelled_as(raw, name))
    };
    let busiest_copy = samples
        .iter()
        .filter(|(_, place, _)| is_inlined_at(*place))
        .max_by_key(|(.., weight)| weight.period);
    match (busiest_copy.and_then(|(_, place, _)| symbols.symbol_at(*place)), misses.quoted()) {
        (Some(host), _) => {
            format!("it is inlined, so annotate `{}`", printable(&plainest(symbols.raw_name(host))))
        }
        (None, names) if names.is_empty() => "`recorder report` lists the sampled functions".into(),
        (None, names) => format!("did you mean {}?", names.join(" or ")),
    }
}

/// The sampled functions that are called `name`. Without a name, the most sampled function.
pub fn choose(
    symbols: &Symbols,
    samples: &[(usize, Place, Weight)],
    name: Option<&str>,
) -> Result<Vec<Hits>> {
    let has_name = |symbol| name.is_none_or(|name| is_spelled_as(symbols.raw_name(symbol), name));
    let mut functions = Hits::gather(symbols, samples.iter().copied(), has_name);
    match name {
        None if functions.is_empty() => {
            bail!("no sample fell in a known function; `recorder report` shows where they fell")
        }
        None => functions.truncate(1),
        Some(name) if functions.is_empty() => {
            bail!(
                "no sample fell in a function called `{name}`; {}",
                advice(symbols, samples, name)
            );
        }
        Some(_) => {}
    }
    Ok(functions)
}
