//! Which of a filter's `dso`, `sym` and `stack` tests hold where in a binary. The kernel is given
//! these very ranges, so it cannot disagree.

use std::ops::Range;

use recorder_common::field::Facts;

use crate::filter::Filter;
use crate::filter::predicate::{Pattern, Predicate, Subject};
use crate::symbols::spelling::{clue, spellings};
use crate::symbols::{Dso, DsoId, Place, Symbols, Unreadable};
use crate::text::{bracketed, nameless_function};

/// Each range's start and facts, from offset 0 up.
pub type Ranges = Vec<(u64, Facts)>;

pub fn facts_at(ranges: &Ranges, offset: u64) -> Facts {
    ranges[ranges.partition_point(|&(start, _)| start <= offset) - 1].1
}

struct FunctionTest {
    fact: Facts,
    is_about_stack: bool,
    pattern: Pattern,
    clue: String,
    clue_pairs: u64,
}

pub struct CodeTests {
    dsos: Vec<(Facts, Pattern)>,
    functions: Vec<FunctionTest>,
}

/// A pattern with a slash is about the path, and any other about the file's name.
pub fn dso_name<'a>(dso: &'a Dso, pattern: &Pattern) -> &'a [u8] {
    let name = if pattern.text.contains('/') { &dso.description.path } else { &dso.short_name };
    name.strip_suffix(b" (deleted)").unwrap_or(name)
}

/// A bit for each pair of adjacent bytes. A name that lacks one of a clue's bits lacks the clue.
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
        let (mut names, text) = (None, String::from_utf8_lossy(raw));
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

    /// The facts that hold anywhere in a DSO, by its name.
    pub fn facts_of_dso(&self, dso: &Dso) -> Facts {
        let named = self.dsos.iter().filter(|(_, pattern)| pattern.matches(dso_name(dso, pattern)));
        named.fold(Facts::NONE, |all, (fact, _)| all | *fact)
    }

    /// Where the functions of the tests in `which` are inlined.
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

    fn stack_tests(&self) -> Facts {
        let tests = self.functions.iter().filter(|test| test.is_about_stack);
        tests.fold(Facts::NONE, |all, test| all | test.fact)
    }

    /// Pictures name code that has no symbol after its binary, in brackets, and perhaps with the
    /// start of its function. Gives the tests for such names, each with the offsets that it means.
    fn label_tests(&self, symbols: &Symbols, dso: DsoId) -> Vec<(Range<u64>, Facts)> {
        let name = &symbols.dso(dso).short_name;
        let meant_by = |pattern: &Pattern| {
            if pattern.matches(&bracketed(name)) {
                return Some(0..u64::MAX);
            }
            let digits = pattern.text.strip_suffix(']')?.rsplit_once("+0x")?.1;
            let offset = u64::from_str_radix(digits, 16).ok()?;
            pattern.matches(&nameless_function(name, offset)).then_some(())?;
            symbols.nameless_function_at(Place { dso, offset }).filter(|it| it.start == offset)
        };
        let tests = self.functions.iter().filter(|it| it.is_about_stack && !it.pattern.is_glob());
        let tests = tests.filter(|_| dso != DsoId::UNKNOWN);
        tests.filter_map(|test| Some((meant_by(&test.pattern)?, test.fact))).collect()
    }

    /// What holds at a place by the recording's own names, and by `in_binary`, which is what holds
    /// there by the binary if that can be read. `None` if the recording says nothing of the place.
    pub fn embedded_facts(
        &self,
        symbols: &Symbols,
        place: Place,
        in_binary: Option<Facts>,
    ) -> Option<Facts> {
        let mut names = symbols.embedded_symbols_at(place).peekable();
        let is_named = names.peek().is_some();
        (is_named || symbols.is_embedded_as_nameless(place)).then_some(())?;
        let labels = self.label_tests(symbols, place.dso).into_iter();
        let labels = labels.filter(|(range, _)| range.contains(&place.offset));
        let labels = labels.fold(Facts::NONE, |all, (_, fact)| all | fact);
        let mut facts = match in_binary {
            _ if is_named => in_binary.unwrap_or(Facts::NONE) & !labels,
            _ => in_binary.unwrap_or(labels),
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

    /// The offsets of the functions that match.
    fn matches(
        &self,
        symbols: &Symbols,
        dso: DsoId,
    ) -> Result<Vec<(Range<u64>, Facts)>, Unreadable> {
        let labels = self.label_tests(symbols, dso);
        let labels_in = |gap: Range<u64>| {
            labels.iter().map(move |(range, fact)| {
                (range.start.max(gap.start)..range.end.min(gap.end), *fact)
            })
        };
        let (mut matches, mut named_to) = (Vec::new(), 0);
        let mut add = |(range, facts): (Range<u64>, Facts)| {
            matches.extend((!facts.is_empty() && !range.is_empty()).then_some((range, facts)));
        };
        symbols.for_each_symbol(dso, |range, raw| {
            labels_in(named_to..range.start).for_each(&mut add);
            named_to = named_to.max(range.end);
            add((range, self.facts_of_function(raw)));
        })?;
        labels_in(named_to..u64::MAX).for_each(add);
        matches.extend(self.inlined(symbols, dso, self.stack_tests())?);
        Ok(matches)
    }

    /// A test holds wherever some symbol that covers the offset matches, so aliases count.
    pub fn ranges(&self, symbols: &Symbols, dso: DsoId) -> Result<Ranges, Unreadable> {
        let everywhere = self.facts_of_dso(symbols.dso(dso));
        let mut matches =
            if self.needs_symbols() { self.matches(symbols, dso)? } else { Vec::new() };
        matches.sort_by_key(|(range, _)| range.start);
        let mut bounds: Vec<_> =
            matches.iter().flat_map(|(range, _)| [range.start, range.end]).chain([0]).collect();
        bounds.sort_unstable();
        bounds.dedup();
        let (mut upcoming, mut open) = (matches.iter().peekable(), Vec::new());
        let facts_from = |bound: u64| {
            open.extend(std::iter::from_fn(|| upcoming.next_if(|(range, _)| range.start <= bound)));
            open.retain(|(range, _)| range.end > bound);
            (bound, open.iter().fold(everywhere, |all, (_, facts)| all | *facts))
        };
        let mut ranges: Ranges = bounds.into_iter().map(facts_from).collect();
        ranges.dedup_by_key(|(_, facts)| *facts);
        ranges.shrink_to_fit();
        Ok(ranges)
    }
}
