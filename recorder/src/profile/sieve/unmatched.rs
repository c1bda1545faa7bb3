//! Warnings about names in a filter that nothing in the recording bears.

use std::collections::BTreeSet;

use super::Sieve;
use super::code::{dso_name, function_names};
use super::judge::{Judge, cgroup_matches};
use crate::filter::predicate::{Pattern, Predicate, Subject};
use crate::symbols::demangle::demangle;
use crate::text::printable;
use recorder_common::field::Facts;

const MAX_NEAR_MISSES: usize = 3;

/// The names that are closest to what the user typed.
struct NearMisses {
    typed: String,
    best: BTreeSet<(usize, String)>,
}

impl NearMisses {
    fn new(typed: &str) -> Self {
        Self { typed: typed.replace(['*', '?'], "").to_lowercase(), best: BTreeSet::new() }
    }

    fn offer(&mut self, name: &[u8]) {
        let shown = printable(name);
        let (typed, lower) = (&self.typed, shown.to_lowercase());
        let allowed = typed.len().div_ceil(3);
        let distance = match lower.len().abs_diff(typed.len()) {
            longer if typed.len() >= 3 && lower.contains(typed) => longer,
            difference if difference <= allowed => match strsim::osa_distance(typed, &lower) {
                close if close <= allowed => close,
                _ => return,
            },
            _ => return,
        };
        self.best.insert((distance, shown.into()));
        if self.best.len() > MAX_NEAR_MISSES {
            self.best.pop_last();
        }
    }

    fn advice(&self) -> String {
        let names: Vec<_> = self.best.iter().map(|(_, name)| format!("`{name}`")).collect();
        if names.is_empty() {
            "check its spelling".into()
        } else {
            format!("near misses: {}", names.join(", "))
        }
    }
}

/// For a pattern that was meant as another kind.
fn pattern_advice(predicate: &Predicate) -> &'static str {
    let Predicate::Name(_, pattern) = predicate else { return "" };
    let text = &pattern.text;
    match (pattern.is_glob(), text.contains(['*', '?'])) {
        (false, false) => "",
        (false, true) => "; for a glob, use `~`",
        (true, true) if !text.contains(".*") && !text.contains(['^', '$', '|']) => "",
        (true, _) => "; `~` matches the whole name with a glob, such as `*json*`",
    }
}

impl Sieve {
    pub fn unmatched_names(&self) -> BTreeSet<String> {
        let each = self
            .judges
            .iter()
            .flat_map(|judge| judge.filter.facts().map(move |fact| (judge, fact)));
        let (matched, unmatched): (Vec<_>, Vec<_>) = each
            .filter_map(|(judge, (number, predicate))| self.check(judge, number, predicate))
            .partition(|(_, advice)| advice.is_none());
        // Events have a judge each, and a name is fine if any of them saw it.
        let unmatched = unmatched
            .into_iter()
            .filter(|(test, _)| !matched.iter().any(|(other, _)| other == test));
        unmatched
            .map(|(test, advice)| format!("{test} matched nothing; {}", advice.unwrap_or_default()))
            .collect()
    }

    /// What a test names, and advice if nothing has that name.
    fn check(
        &self,
        judge: &Judge,
        number: u8,
        predicate: &Predicate,
    ) -> Option<(String, Option<String>)> {
        let (kind, typed) = match predicate {
            Predicate::Name(Subject::Comm, pattern) => ("thread name", &pattern.text),
            Predicate::Name(Subject::Dso, pattern) => ("binary", &pattern.text),
            Predicate::Name(_, pattern) => ("function", &pattern.text),
            Predicate::Cgroup { path, .. } => ("cgroup", path),
            Predicate::Field(..) => return None,
        };
        let mut misses = NearMisses::new(typed);
        let mut is_match = |name: &[u8], pattern: &Pattern| {
            misses.offer(name);
            pattern.matches(name)
        };
        let symbols = &self.machine.symbols;
        let found = match predicate {
            Predicate::Name(Subject::Comm, pattern) => {
                self.machine.comms().any(|name| is_match(name, pattern))
            }
            Predicate::Name(Subject::Dso, pattern) => {
                symbols.dsos().any(|(_, dso)| is_match(dso_name(dso, pattern), pattern))
            }
            Predicate::Name(..) => {
                let found = judge
                    .by_dso
                    .values()
                    .flatten()
                    .any(|&(_, facts)| !(facts & Facts::only(number)).is_empty());
                for &dso in judge.by_dso.keys().filter(|_| !found) {
                    symbols.for_each_symbol(dso, |_, raw| {
                        misses.offer(function_names(raw).get(2).unwrap_or(&demangle(raw)));
                    });
                }
                found
            }
            _ => self
                .cgroups
                .values()
                .inspect(|path| misses.offer(path))
                .any(|path| cgroup_matches(path, typed, false)),
        };
        Some((
            format!("the {kind} `{}` in the filter", printable(typed.as_bytes())),
            (!found).then(|| misses.advice() + pattern_advice(predicate)),
        ))
    }
}
