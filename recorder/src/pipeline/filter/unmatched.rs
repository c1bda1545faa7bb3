//! Warnings about names in a filter that match nothing in the recording, and about inlined
//! functions that the filter could not see.

use std::collections::BTreeSet;

use recorder_common::field::Facts;

use super::Filters;
use super::code::dso_name;
use super::evaluator::{Evaluator, cgroup_matches};
use crate::filter::predicate::{Predicate, Subject};
use crate::machine::Machine;
use crate::near_misses::NearMisses;
use crate::symbols::spelling::plainest;
use crate::text::{first_few, printable};

/// How many unmatched names get suggestions. Each search may read every symbol of the kernel.
const MAX_SEARCHES: usize = 6;

/// Advice for a pattern that looks like the wrong kind: a glob compared with `==`, or a regular
/// expression or a substring matched with `~`.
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

/// The kind of name that a test matches, as a warning words it, and the name that the user typed.
fn named(predicate: &Predicate) -> Option<(&'static str, &str)> {
    match predicate {
        Predicate::Name(Subject::Comm, pattern) => Some(("thread name", &pattern.text)),
        Predicate::Name(Subject::Dso, pattern) => Some(("binary", &pattern.text)),
        Predicate::Name(_, pattern) => Some(("function", &pattern.text)),
        Predicate::Cgroup { path, .. } => Some(("cgroup", path)),
        Predicate::Field(..) | Predicate::Label(..) => None,
    }
}

impl Filters {
    /// Notes which tests match a name that the machine has now. Must be called before the machine
    /// evicts names.
    pub(in crate::pipeline) fn note_names(&mut self, machine: &Machine) {
        for evaluator in &mut self.evaluators {
            for (number, predicate) in evaluator.filter.facts() {
                let fact = Facts::only(number);
                if (evaluator.matched_names & fact).is_empty()
                    && has_matching_name(machine, predicate)
                {
                    evaluator.matched_names = evaluator.matched_names | fact;
                }
            }
        }
    }

    pub(in crate::pipeline) fn unseen_inlines_warning(&self, machine: &Machine) -> Option<String> {
        let evaluators = self.evaluators.iter().filter(|evaluator| evaluator.tests_stacks());
        let dsos = BTreeSet::from_iter(evaluators.flat_map(Evaluator::embedded_dsos));
        let lost = dsos.into_iter().filter(|&dso| machine.symbols.has_lost_debug_info(dso));
        let names =
            BTreeSet::from_iter(lost.map(|dso| printable(&machine.symbols.dso(dso).short_name)));
        let cause = if machine.symbols.is_recording_only() {
            "since the window has none; to find them, give the filter when starting"
        } else {
            "whose debug information is not here; run `recorder archive` where it is"
        };
        (!names.is_empty()).then(|| {
            format!("`stack` does not see inlined functions in {}, {cause}", first_few(names))
        })
    }

    pub(in crate::pipeline) fn unmatched_names(&mut self, machine: &Machine) -> BTreeSet<String> {
        self.note_names(machine);
        let tests = self.evaluators.iter().flat_map(|evaluator| {
            evaluator.filter.facts().map(move |(number, predicate)| (evaluator, number, predicate))
        });
        let (matched, unmatched): (Vec<_>, Vec<_>) = tests.partition(|&(evaluator, number, _)| {
            !(evaluator.matched_names & Facts::only(number)).is_empty()
        });
        // Events can have an evaluator each. A name needs no warning if any of them matched it, and
        // otherwise gets only one.
        let mut handled: BTreeSet<_> = matched.iter().filter_map(|test| named(test.2)).collect();
        let unmatched = unmatched.into_iter().filter_map(|(evaluator, number, predicate)| {
            Some((
                evaluator,
                number,
                predicate,
                named(predicate).filter(|&name| handled.insert(name))?,
            ))
        });
        let warnings = unmatched.enumerate().map(|(index, (evaluator, number, predicate, (kind, typed)))| {
            if index < MAX_SEARCHES && is_only_inlined(machine, evaluator, number, predicate) {
                return format!(
                    "the function `{}` in the filter exists only inlined, which `sym` does not see; use `stack`",
                    printable(typed.as_bytes())
                );
            }
            let mut misses = NearMisses::new(typed);
            if index < MAX_SEARCHES {
                offer_names(machine, evaluator, predicate, &mut misses);
            }
            let advice = match misses.quoted() {
                names if names.is_empty() => "check its spelling".into(),
                names => format!("near misses: {}", names.join(", ")),
            };
            let typed = printable(typed.as_bytes());
            format!(
                "the {kind} `{typed}` in the filter matched nothing; {advice}{}",
                pattern_advice(predicate)
            )
        });
        warnings.collect()
    }
}

/// Whether the machine has a name that a test matches. Always false for functions, whose matches
/// are noted as binaries are read.
fn has_matching_name(machine: &Machine, predicate: &Predicate) -> bool {
    match predicate {
        Predicate::Name(Subject::Comm, pattern) => {
            machine.comms().any(|name| pattern.matches(name))
        }
        Predicate::Name(Subject::Dso, pattern) => {
            machine.symbols.dsos().any(|dso| pattern.matches(dso_name(dso, pattern)))
        }
        Predicate::Name(..) => false,
        Predicate::Cgroup { path, .. } => {
            machine.cgroups.iter().any(|(_, known)| cgroup_matches(known, path, false))
        }
        Predicate::Field(..) | Predicate::Label(..) => true,
    }
}

/// For a `sym` test that no symbol matched: whether it matches an inlined function.
fn is_only_inlined(
    machine: &Machine,
    evaluator: &Evaluator,
    number: u8,
    predicate: &Predicate,
) -> bool {
    let has_inlined_copies = |&dso| {
        evaluator
            .code
            .inlined(&machine.symbols, dso, Facts::only(number))
            .is_ok_and(|it| !it.is_empty())
    };
    matches!(predicate, Predicate::Name(Subject::Sym, _))
        && evaluator.by_dso.keys().any(has_inlined_copies)
}

fn offer_names(
    machine: &Machine,
    evaluator: &Evaluator,
    predicate: &Predicate,
    misses: &mut NearMisses,
) {
    let symbols = &machine.symbols;
    match predicate {
        Predicate::Name(Subject::Comm, _) => machine.comms().for_each(|name| misses.offer(name)),
        Predicate::Name(Subject::Dso, pattern) => {
            symbols.dsos().for_each(|dso| misses.offer(dso_name(dso, pattern)));
        }
        Predicate::Name(..) => {
            symbols.embedded_names().for_each(|raw| misses.offer(&plainest(raw)));
            for &dso in evaluator.by_dso.keys() {
                // A binary that can no longer be read has no symbols to suggest.
                let _ = symbols.for_each_symbol(dso, |_, raw| {
                    misses.offer(&plainest(raw));
                });
            }
        }
        _ => machine.cgroups.iter().for_each(|(_, path)| misses.offer(path)),
    }
}
