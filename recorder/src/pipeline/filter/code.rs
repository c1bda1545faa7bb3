//! Which of a filter's `dso`, `sym` and `stack` tests hold where in a binary. The kernel is given
//! these very ranges, so it cannot disagree.

use std::ops::Range;

use recorder_common::field::Facts;

use crate::filter::Filter;
use crate::filter::predicate::{Pattern, Predicate, Subject};
use crate::symbols::spelling::spellings;
use crate::symbols::{Dso, DsoId, Symbols, Unreadable};
use crate::text::bracketed;

/// What demangling adds to a name. Any other word of the result is in the mangled name too.
const DEMANGLER_WORDS: &str = "std allocator basic_string char_traits basic_istream basic_ostream \
    basic_iostream operator new delete anonymous namespace lambda unnamed type const volatile \
    restrict unsigned signed char8_t char16_t char32_t wchar_t short int long __int128 float \
    __float128 double bool void auto decltype nullptr_t noexcept vtable typeinfo name construction \
    virtual thunk covariant return guard variable reference temporary wrapper function clone \
    closure shim usize isize u128 i128 unsafe extern sizeof false true";

/// Each range's start and facts, from offset 0 up.
pub type Ranges = Vec<(u64, Facts)>;

pub fn facts_at(ranges: &Ranges, offset: u64) -> Facts {
    ranges[ranges.partition_point(|&(start, _)| start <= offset) - 1].1
}

struct FunctionTest {
    fact: Facts,
    is_about_stack: bool,
    pattern: Pattern,
    /// Text that a matching name has even when mangled. It saves demangling nearly all names.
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

fn clue(pattern: &Pattern) -> String {
    let plain = pattern.text.split('[').next().unwrap_or_default();
    let words = plain.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let reliable = words.filter(|word| {
        word.len() >= 4
            && !word.starts_with(|c: char| c.is_ascii_digit())
            && !DEMANGLER_WORDS.contains(word)
    });
    reliable.max_by_key(|word| word.len()).unwrap_or_default().into()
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
                        clue: clue(pattern),
                        clue_pairs: letter_pairs(clue(pattern).as_bytes()),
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
    pub fn inlined(&self, symbols: &Symbols, dso: DsoId, which: Facts) -> Vec<(Range<u64>, Facts)> {
        let tests = self.functions.iter().filter(|test| !(test.fact & which).is_empty());
        let clues: Vec<_> = tests.map(|test| test.clue.as_str()).collect();
        let choose = |raw: &[u8]| {
            Some(self.facts_of_function(raw) & which).filter(|facts| !facts.is_empty())
        };
        if clues.is_empty() { Vec::new() } else { symbols.inlined(dso, &clues, choose) }
    }

    fn stack_tests(&self, is_chosen: impl Fn(&Pattern) -> bool) -> Facts {
        let tests =
            self.functions.iter().filter(|test| test.is_about_stack && is_chosen(&test.pattern));
        tests.fold(Facts::NONE, |all, test| all | test.fact)
    }

    /// The offsets of the functions that match. Pictures name the code between symbols after its
    /// binary, in brackets, so that is a function too.
    fn matches(
        &self,
        symbols: &Symbols,
        dso: DsoId,
    ) -> Result<Vec<(Range<u64>, Facts)>, Unreadable> {
        let label = bracketed(&symbols.dso(dso).short_name);
        let unnamed = self.stack_tests(|pattern| {
            dso != DsoId::UNKNOWN && !pattern.is_glob() && pattern.matches(&label)
        });
        let (mut matches, mut named_to) = (Vec::new(), 0);
        let mut add = |range: Range<u64>, facts: Facts| {
            matches.extend((!facts.is_empty() && !range.is_empty()).then_some((range, facts)));
        };
        symbols.for_each_symbol(dso, |range, raw| {
            add(named_to..range.start, unnamed);
            named_to = named_to.max(range.end);
            add(range, self.facts_of_function(raw));
        })?;
        add(named_to..u64::MAX, unnamed);
        matches.extend(self.inlined(symbols, dso, self.stack_tests(|_| true)));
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
