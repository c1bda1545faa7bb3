//! The filter language: text to a typed condition to the program that `recorder-common` evaluates.

mod bind;
mod condition;
mod error;
mod file;
mod needs;
mod numeric;
pub mod predicate;
mod syntax;
pub mod terms;
#[cfg(test)]
mod tests;

use recorder_common::field::{Facts, Field, Values};
use recorder_common::program::{Program, Step, Verdict};
use recorder_common::waits::State;

use condition::{Condition, Source};
pub use error::Error;
use error::Fault;
pub use file::read_file;
pub use needs::is_recorded;
use predicate::{Predicate, Subject};
use syntax::{Expression, Shape};
use terms::Term;

use crate::format::note::MAX_TEXT_BYTES;
use crate::format::tracing::Tracepoint;

/// What a filter's words refer to.
pub trait Scope {
    /// The path from the root of the cgroup that the user named, or why there is none.
    fn cgroup(&self, path: &str) -> Result<String, String>;

    /// Where samples do not say which cgroup they are in: the id that the path has at present.
    fn cgroup_id(&self, _path: &str) -> Option<u64> {
        None
    }

    /// The event's tracepoint, whose fields come before the terms of the same name.
    fn tracepoint(&self) -> Option<&Tracepoint>;
}

/// A part of a filter that every kept sample satisfies.
#[derive(Clone, Debug)]
pub struct Clause {
    pub text: String,
    condition: Condition,
}

impl Clause {
    /// The numeric term of each test that has one.
    pub fn terms(&self) -> impl Iterator<Item = &'static Term> {
        self.condition.leaves().into_iter().filter_map(|leaf| match leaf.source {
            Source::Term(term) => Some(term),
            Source::Fact(..) => None,
        })
    }

    /// The number and the predicate of each other test.
    pub fn facts(&self) -> impl Iterator<Item = (u8, &Predicate)> {
        self.condition.leaves().into_iter().filter_map(|leaf| match &leaf.source {
            Source::Fact(number, predicate) => Some((*number, &**predicate)),
            Source::Term(_) => None,
        })
    }

    /// The clause as it was understood, with every grouping spelled out.
    pub fn parsed(&self) -> String {
        self.condition.render(&|leaf| Some(leaf.text.clone())).unwrap_or_default()
    }

    /// The clause for the kernel's event filter, if it tests only what that can.
    pub fn for_event_filter(&self) -> Option<String> {
        self.condition.render(&|leaf| match &leaf.source {
            Source::Fact(_, predicate) => match &**predicate {
                Predicate::Field(field, test) => Some(format!(
                    "{}({})",
                    if leaf.test.negated { "!" } else { "" },
                    test.for_event_filter(field)?
                )),
                _ => None,
            },
            Source::Term(_) => None,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// As the user typed it.
    pub texts: Vec<String>,
    pub clauses: Vec<Clause>,
}

fn parse_each(
    texts: &[String],
    mut take: impl FnMut(&str, &Expression) -> Result<(), Fault>,
) -> Result<(), Error> {
    let mut tests = 0;
    texts.iter().try_for_each(|text| {
        let parsed = if text.len() > MAX_TEXT_BYTES {
            Err(Fault::new(
                &(0..0),
                format!("a filter is at most {} KiB long; shorten it", MAX_TEXT_BYTES >> 10),
            ))
        } else {
            syntax::parse(text, &mut tests)
        };
        parsed
            .and_then(|expression| take(text, &expression))
            .map_err(|fault| Error { text: text.clone(), fault })
    })
}

/// The name of each term, and what it is compared with.
pub fn describe_terms() -> impl Iterator<Item = (String, String)> {
    let names =
        predicate::SUBJECTS.iter().map(|(name, _)| ((*name).into(), "a name or a glob".into()));
    names.chain(terms::TERMS.iter().map(|term| {
        let symbols: Vec<_> = term.symbols.iter().map(|symbol| symbol.0).collect();
        let plain = match term.names[0] {
            "cgroup" => "a path",
            "wait" => "a time",
            _ => "a number",
        };
        (term.names.join(", "), if symbols.is_empty() { plain.into() } else { symbols.join(", ") })
    }))
}

/// Finds the faults that do not depend on the event.
pub fn check_syntax(texts: &[String]) -> Result<(), Error> {
    parse_each(texts, |_, _| Ok(()))
}

/// Whether a term of that name is among them. It needs no event.
pub fn mentions(texts: &[String], term: &str) -> bool {
    let mut is_found = false;
    let look = |_: &str, expression: &Expression| {
        is_found |= expression.has_term(term);
        Ok(())
    };
    parse_each(texts, look).is_ok() && is_found
}

impl Filter {
    /// The filter that keeps what all of `texts` keep.
    pub fn new(texts: &[String], scope: &dyn Scope) -> Result<Self, Error> {
        let (mut filter, mut facts) = (Self { texts: texts.to_vec(), clauses: Vec::new() }, 0);
        parse_each(texts, |text, expression| {
            filter.add_clauses(text, expression, scope, &mut facts)
        })?;
        Ok(filter)
    }

    fn add_clauses(
        &mut self,
        text: &str,
        node: &Expression,
        scope: &dyn Scope,
        facts: &mut usize,
    ) -> Result<(), Fault> {
        if let Shape::All(parts) = &node.shape {
            return parts.iter().try_for_each(|part| self.add_clauses(text, part, scope, facts));
        }
        let condition = Condition::new(node, false, scope, facts)?;
        self.clauses.push(Clause { text: text[node.span.clone()].to_owned(), condition });
        Ok(())
    }

    /// Some of the clauses, or `None` for none. Facts keep their numbers.
    pub fn only(&self, is_chosen: impl FnMut(&&Clause) -> bool) -> Option<Self> {
        let clauses: Vec<_> = self.clauses.iter().filter(is_chosen).cloned().collect();
        (!clauses.is_empty()).then(|| Self { texts: self.texts.clone(), clauses })
    }

    pub fn terms(&self) -> impl Iterator<Item = &'static Term> {
        self.clauses.iter().flat_map(Clause::terms)
    }

    pub fn facts(&self) -> impl Iterator<Item = (u8, &Predicate)> {
        self.clauses.iter().flat_map(Clause::facts)
    }

    /// The facts about any of `subjects`.
    pub fn facts_about(&self, subjects: &[Subject]) -> Facts {
        let about = self.facts().filter(|(_, predicate)| matches!(predicate, Predicate::Name(subject, _) if subjects.contains(subject)));
        about.fold(Facts::NONE, |all, (number, _)| all | Facts::only(number))
    }

    pub fn tests_stacks(&self) -> bool {
        !self.facts_about(&[Subject::Stack]).is_empty()
    }

    pub fn cgroup_facts(&self) -> Facts {
        let about =
            self.facts().filter(|(_, predicate)| matches!(predicate, Predicate::Cgroup { .. }));
        about.fold(Facts::NONE, |all, (number, _)| all | Facts::only(number))
    }

    pub fn tests_cgroups(&self) -> bool {
        !self.cgroup_facts().is_empty() || self.terms().any(|term| term.field == Field::Cgroup)
    }

    /// Whether it drops every sample that is no wait.
    pub fn keeps_only_waits(&self) -> bool {
        let mut values = Values::default();
        values.set(Field::Wait, 0);
        values.set(Field::State, State::Running as u64);
        let is_about_waits = |clause: &&Clause| {
            clause.terms().any(|term| matches!(term.field, Field::Wait | Field::State))
        };
        let verdict = self.only(is_about_waits).map(|filter| filter.program().evaluate(&values));
        matches!(verdict, Some(Verdict::Drop))
    }

    pub fn program(&self) -> Box<Program> {
        let mut program = Box::new(Program::EMPTY);
        for (index, clause) in self.clauses.iter().enumerate() {
            for step in clause.condition.steps().into_iter().chain([Step::require(index as u32)]) {
                program.push(step).expect("the parser limits the number of tests");
            }
        }
        program
    }
}
