//! Computes the ranges of a binary in which each of a filter's `dso`, `sym` and `stack` tests
//! holds. The kernel's filter is given the same ranges, so it cannot disagree with userspace.

use std::ops::Range;

use recorder_common::field::Facts;

use super::unnamed::EvalLoop;
use crate::filter::Filter;
use crate::filter::predicate::{Pattern, Predicate, Subject};
use crate::symbols::spelling::{clue, spellings};
use crate::symbols::{Dso, DsoId, Place, Symbols, Unreadable};
use crate::text::{bracketed, nameless_function};

/// Consecutive ranges of file offsets, each as its start and its facts. The first starts at offset
/// 0.
pub type Ranges = Vec<(u64, Facts)>;

pub fn facts_at(ranges: &Ranges, offset: u64) -> Facts {
    ranges[ranges.partition_point(|&(start, _)| start <= offset) - 1].1
}

const MAX_EVAL_LOOPS: usize = 16;

/// A `sym` or `stack` test.
struct FunctionTest {
    fact: Facts,
    is_about_stack: bool,
    pattern: Pattern,
    /// Text that every matching symbol contains even when it is mangled. See [`clue`].
    clue: String,
    /// The [`letter_pairs`] of `clue`.
    clue_pairs: u64,
}

/// A filter's tests on binaries and on functions.
pub struct CodeTests {
    dsos: Vec<(Facts, Pattern)>,
    functions: Vec<FunctionTest>,
}

/// The name of a DSO that `pattern` is matched against: its path if the pattern has a slash, and
/// otherwise its file name.
pub fn dso_name<'a>(dso: &'a Dso, pattern: &Pattern) -> &'a [u8] {
    let name = if pattern.text.contains('/') { &dso.description.path } else { &dso.short_name };
    name.strip_suffix(b" (deleted)").unwrap_or(name)
}

/// A 64-bit Bloom filter of the pairs of adjacent bytes in `text`. A name that lacks one of a
/// clue's bits cannot contain the clue.
fn letter_pairs(text: &[u8]) -> u64 {
    text.windows(2)
        .fold(0, |bits, pair| bits | 1 << (pair[0].wrapping_mul(5).wrapping_add(pair[1]) % 64))
}

impl CodeTests {
    pub fn new(filter: &Filter) -> Self {
        let mut tests = Self { dsos: Vec::new(), functions: Vec::new() };
        for (number, predicate) in filter.facts() {
            let fact = Facts::only(number);
            match predicate {
                Predicate::Name(Subject::Dso, pattern) => tests.dsos.push((fact, pattern.clone())),
                Predicate::Name(subject @ (Subject::Sym | Subject::Stack), pattern) => {
                    tests.functions.push(FunctionTest {
                        fact,
                        is_about_stack: *subject == Subject::Stack,
                        pattern: pattern.clone(),
                        clue: clue(&pattern.text).into(),
                        clue_pairs: letter_pairs(clue(&pattern.text).as_bytes()),
                    });
                }
                _ => {}
            }
        }
        tests
    }

    pub fn needs_symbols(&self) -> bool {
        !self.functions.is_empty()
    }

    fn facts_of_function(&self, raw: &[u8]) -> Facts {
        let mut names = None;
        let text = String::from_utf8_lossy(raw);
        let pairs = letter_pairs(raw);
        let matching = self.functions.iter().filter(|test| {
            test.clue_pairs & !pairs == 0
                && text.contains(&test.clue)
                && names
                    .get_or_insert_with(|| spellings(raw))
                    .iter()
                    .any(|name| test.pattern.matches(name))
        });
        matching.fold(Facts::NONE, |all, test| all | test.fact)
    }

    /// The `dso` tests that match a DSO's name, and so hold everywhere in it.
    pub fn facts_of_dso(&self, dso: &Dso) -> Facts {
        let named = self.dsos.iter().filter(|(_, pattern)| pattern.matches(dso_name(dso, pattern)));
        named.fold(Facts::NONE, |all, (fact, _)| all | *fact)
    }

    /// The ranges of a DSO in which functions that match the tests in `which` are inlined.
    pub fn inlined(
        &self,
        symbols: &Symbols,
        dso: DsoId,
        which: Facts,
    ) -> Result<Vec<(Range<u64>, Facts)>, Unreadable> {
        let tests = self.functions.iter().filter(|test| !(test.fact & which).is_empty());
        let clues: Vec<_> = tests.map(|test| test.clue.as_str()).collect();
        let choose = |raw: &[u8]| {
            Some(self.facts_of_function(raw) & which).filter(|facts| !facts.is_empty())
        };
        if clues.is_empty() { Ok(Vec::new()) } else { symbols.inlined(dso, &clues, choose) }
    }

    /// The `stack` tests that can match any number of names.
    pub fn stack_globs(&self) -> Facts {
        let tests =
            self.functions.iter().filter(|test| test.is_about_stack && test.pattern.is_glob());
        tests.fold(Facts::NONE, |all, test| all | test.fact)
    }

    fn stack_tests(&self) -> Facts {
        let tests = self.functions.iter().filter(|test| test.is_about_stack);
        tests.fold(Facts::NONE, |all, test| all | test.fact)
    }

    /// Views label code without a symbol by its binary's name in brackets, perhaps with the offset
    /// of its function. Returns the `stack` tests that match such a label, each with the offsets
    /// that the label stands for.
    fn label_tests(&self, symbols: &Symbols, dso: DsoId) -> Vec<(Range<u64>, Facts)> {
        if dso == DsoId::UNKNOWN {
            return Vec::new();
        }
        let name = &symbols.dso(dso).short_name;
        let offsets_of_label = |pattern: &Pattern| {
            if pattern.matches(&bracketed(name)) {
                return Some(0..u64::MAX);
            }
            let digits = pattern.text.strip_suffix(']')?.rsplit_once("+0x")?.1;
            let offset = u64::from_str_radix(digits, 16).ok()?;
            if !pattern.matches(&nameless_function(name, offset)) {
                return None;
            }
            symbols.nameless_function_at(Place { dso, offset }).filter(|it| it.start == offset)
        };
        let tests = self.functions.iter().filter(|it| it.is_about_stack && !it.pattern.is_glob());
        tests.filter_map(|test| Some((offsets_of_label(&test.pattern)?, test.fact))).collect()
    }

    /// The facts of a place by the symbols embedded in the recording, combined with `in_binary`,
    /// the facts that the binary gives for the place if it can be read. `None` if the recording
    /// embeds nothing about the place.
    pub fn embedded_facts(
        &self,
        symbols: &Symbols,
        place: Place,
        in_binary: Option<Facts>,
    ) -> Option<Facts> {
        let mut names = symbols.embedded_symbols_at(place).peekable();
        let is_named = names.peek().is_some();
        if !is_named && !symbols.is_embedded_as_nameless(place) {
            return None;
        }
        let labels = self.label_tests(symbols, place.dso).into_iter();
        let labels = labels.filter(|(range, _)| range.contains(&place.offset));
        let labels = labels.fold(Facts::NONE, |all, (_, fact)| all | fact);
        let mut facts = if is_named {
            in_binary.unwrap_or(Facts::NONE) & !labels
        } else {
            in_binary.unwrap_or(labels)
        };
        for symbol in names.filter(|symbol| symbol.range().contains(&place.offset)) {
            facts = facts | self.facts_of_function(symbols.raw_name(symbol));
        }
        let scopes = symbols.embedded_scopes_at(place).unwrap_or_default();
        for name in scopes.iter().rev().skip(1).flat_map(|scope| &scope.function) {
            facts = facts | self.facts_of_function(name) & self.stack_tests();
        }
        Some(facts | self.facts_of_dso(symbols.dso(place.dso)))
    }

    /// The ranges of a DSO that match a test: symbols, labelled gaps between symbols, and inlined
    /// functions. The ranges may overlap.
    fn matches(
        &self,
        symbols: &Symbols,
        dso: DsoId,
        eval_loops: &mut Vec<EvalLoop>,
    ) -> Result<Vec<(Range<u64>, Facts)>, Unreadable> {
        let labels = self.label_tests(symbols, dso);
        let labels_in = |gap: Range<u64>| {
            labels.iter().map(move |(range, fact)| {
                (range.start.max(gap.start)..range.end.min(gap.end), *fact)
            })
        };
        let mut matches = Vec::new();
        let mut named_to = 0;
        let mut add = |(range, facts): (Range<u64>, Facts)| {
            if !facts.is_empty() && !range.is_empty() {
                matches.push((range, facts));
            }
        };
        symbols.for_each_symbol(dso, |range, raw| {
            labels_in(named_to..range.start).for_each(&mut add);
            named_to = named_to.max(range.end);
            eval_loops.extend(
                EvalLoop::of(raw, range.clone()).filter(|_| eval_loops.len() < MAX_EVAL_LOOPS),
            );
            add((range, self.facts_of_function(raw)));
        })?;
        labels_in(named_to..u64::MAX).for_each(add);
        // The whole binary stands in only for an eval loop that has no symbol.
        if eval_loops.len() > 1 {
            eval_loops.retain(|it| it.offsets.end != u64::MAX);
        }
        matches.extend(self.inlined(symbols, dso, self.stack_tests())?);
        Ok(matches)
    }

    /// The facts of a whole DSO, and its eval loops. A test holds wherever any symbol that covers the offset
    /// matches, so aliases count.
    pub fn ranges(
        &self,
        symbols: &Symbols,
        dso: DsoId,
    ) -> Result<(Ranges, Vec<EvalLoop>), Unreadable> {
        let mut eval_loops = Vec::new();
        let matches = if self.needs_symbols() {
            self.matches(symbols, dso, &mut eval_loops)?
        } else {
            Vec::new()
        };
        Ok((flatten(self.facts_of_dso(symbols.dso(dso)), matches), eval_loops))
    }
}

/// Turns ranges that may overlap into consecutive ones.
pub fn flatten(everywhere: Facts, mut matches: Vec<(Range<u64>, Facts)>) -> Ranges {
    matches.sort_by_key(|(range, _)| range.start);
    let mut bounds: Vec<_> =
        matches.iter().flat_map(|(range, _)| [range.start, range.end]).chain([0]).collect();
    bounds.sort_unstable();
    bounds.dedup();
    let mut upcoming = matches.iter().peekable();
    let mut open = Vec::new();
    let facts_from = |bound: u64| {
        open.extend(std::iter::from_fn(|| upcoming.next_if(|(range, _)| range.start <= bound)));
        open.retain(|(range, _)| range.end > bound);
        (bound, open.iter().fold(everywhere, |all, (_, facts)| all | *facts))
    };
    let mut ranges: Ranges = bounds.into_iter().map(facts_from).collect();
    ranges.dedup_by_key(|(_, facts)| *facts);
    ranges.shrink_to_fit();
    ranges
}
