//! Which of a filter's `dso`, `sym` and `stack` tests hold where in a binary. The kernel is given
//! these very ranges, so it cannot disagree.

use std::borrow::Cow;

use recorder_common::field::Facts;

use crate::filter::Filter;
use crate::filter::predicate::{Pattern, Predicate, Subject};
use crate::symbols::demangle::spellings;
use crate::symbols::{Dso, DsoId, Symbols, Unreadable};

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

/// Every way to write a symbol's name. A version, as in `memcpy@@GLIBC_2.14`, is no part of it.
pub fn function_names(raw: &[u8]) -> Vec<Cow<'_, [u8]>> {
    let version = memchr::memchr(b'@', raw).filter(|_| !raw.ends_with(b"@plt"));
    let mut names = spellings(&raw[..version.unwrap_or(raw.len())]);
    names.extend(version.map(|_| raw.into()));
    names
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
                Predicate::Name(Subject::Sym | Subject::Stack, pattern) => {
                    tests.functions.push(FunctionTest {
                        fact,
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
                    .get_or_insert_with(|| function_names(raw))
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

    /// A test holds wherever some symbol that covers the offset matches, so aliases count.
    pub fn ranges(&self, symbols: &Symbols, dso: DsoId) -> Result<Ranges, Unreadable> {
        let (everywhere, mut matches) = (self.facts_of_dso(symbols.dso(dso)), Vec::new());
        if self.needs_symbols() {
            symbols.for_each_symbol(dso, |range, raw| {
                let facts = self.facts_of_function(raw);
                if !facts.is_empty() {
                    matches.push((range, facts));
                }
            })?;
        }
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
