//! The filter language. A filter's text is parsed (`syntax`), its comparisons are bound to terms
//! (`bind`), and the resulting `condition` is compiled to a [`Program`] for `recorder-common`'s
//! evaluator, which runs both in eBPF and in userspace.
//!
//! A program is a list of clauses, each a postfix expression over a stack of bits. Every comparison
//! compiles to `low <= value & mask <= high`, or its negation. A test on a name, a cgroup's path or
//! a tracepoint's field is a [`Predicate`]. It is evaluated outside the program, which tests only
//! the resulting bit: a fact of the sample.

mod bind;
mod condition;
mod error;
mod file;
pub mod label;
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

use crate::format::labels::Declared;
use crate::format::note::MAX_TEXT_BYTES;
use crate::format::tracing::Tracepoint;

/// Resolves the cgroups and tracepoint fields that a filter mentions.
pub trait FilterContext {
    /// Turns a cgroup path that the user typed into the path from the hierarchy's root. The error
    /// is a message for the user.
    fn cgroup(&self, path: &str) -> Result<String, String>;

    /// The id that the cgroup at this path has now, if the kernel's samples do not identify their
    /// cgroup. The filter then compares ids instead of paths.
    fn cgroup_id(&self, _path: &str) -> Option<u64> {
        None
    }

    /// The event's tracepoint. Its fields take precedence over terms of the same name.
    fn tracepoint(&self) -> Option<&Tracepoint>;

    /// The recording's labels.
    fn labels(&self) -> &[Declared] {
        &[]
    }
}

/// One operand of a filter's top-level `&&` or `,`. A sample is kept only if it satisfies every
/// clause.
#[derive(Clone, Debug)]
pub struct Clause {
    pub text: String,
    condition: Condition,
}

impl Clause {
    /// The term of each numeric test.
    pub fn terms(&self) -> impl Iterator<Item = &'static Term> {
        self.condition.leaves().into_iter().filter_map(|leaf| match leaf.source {
            Source::Term(term) => Some(term),
            Source::Fact(..) => None,
        })
    }

    /// The fact number and the predicate of each test that is not numeric.
    pub fn facts(&self) -> impl Iterator<Item = (u8, &Predicate)> {
        self.condition.leaves().into_iter().filter_map(|leaf| match &leaf.source {
            Source::Fact(number, predicate) => Some((*number, &**predicate)),
            Source::Term(_) => None,
        })
    }

    pub fn tests_only_stacks(&self) -> bool {
        let is_of_stack = |(_, fact)| matches!(fact, &Predicate::Name(Subject::Stack, _));
        self.terms().next().is_none() && self.facts().all(is_of_stack)
    }

    /// The clause as it was understood, with every grouping spelled out.
    pub fn parsed(&self) -> String {
        self.condition.render(&|leaf| Some(leaf.text.clone())).unwrap_or_default()
    }

    /// The clause in the syntax of the kernel's tracepoint filter. `None` if that filter cannot
    /// express it.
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
    /// The filter's texts, as the user typed them.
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
    names
        .chain(terms::TERMS.iter().map(|term| {
            let symbols: Vec<_> = term.symbols.iter().map(|symbol| symbol.0).collect();
            let plain = match term.names[0] {
                "cgroup" => "a path",
                "wait" => "a time",
                "size" => "an allocation's bytes",
                _ => "a number",
            };
            (
                term.names.join(", "),
                if symbols.is_empty() { plain.into() } else { symbols.join(", ") },
            )
        }))
        .chain([(format!("{}NAME", label::PREFIX), "text, a glob or a number".into())])
}

/// A clause that tests a term for exactly this text. Where a filter cannot quote that, it is a pattern
/// with `?` for each character that cannot be typed.
pub fn equality(term: &str, text: &[u8]) -> String {
    let shown = crate::text::printable(text);
    if shown.as_bytes() == text && !shown.ends_with('\\') && !shown.contains("\\\"") {
        return format!("{term} == \"{}\"", shown.replace('"', "\\\""));
    }
    let escaped = |c: char| match c {
        '\\' | '"' | '*' | '?' | '[' => format!("\\{c}"),
        _ if crate::text::printable(c.to_string().as_bytes()) != c.to_string() => "?".into(),
        _ => c.into(),
    };
    let pattern = String::from_iter(String::from_utf8_lossy(text).chars().map(escaped));
    format!("{term} ~ \"{pattern}\"")
}

/// Finds the errors that do not depend on the event.
pub fn check_syntax(texts: &[String]) -> Result<(), Error> {
    parse_each(texts, |_, _| Ok(()))
}

/// Whether any of the texts tests the term with this name. It only parses them, so it needs no
/// event.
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
    pub fn new(texts: &[String], context: &dyn FilterContext) -> Result<Self, Error> {
        let mut filter = Self { texts: texts.to_vec(), clauses: Vec::new() };
        let mut facts = 0;
        parse_each(texts, |text, expression| {
            filter.add_clauses(text, expression, context, &mut facts)
        })?;
        Ok(filter)
    }

    fn add_clauses(
        &mut self,
        text: &str,
        node: &Expression,
        context: &dyn FilterContext,
        facts: &mut usize,
    ) -> Result<(), Fault> {
        if let Shape::All(parts) = &node.shape {
            return parts.iter().try_for_each(|part| self.add_clauses(text, part, context, facts));
        }
        let condition = Condition::new(node, false, context, facts)?;
        self.clauses.push(Clause { text: text[node.span.clone()].to_owned(), condition });
        Ok(())
    }

    /// A filter with only the chosen clauses, or `None` if none is chosen. Facts keep their
    /// numbers.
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
        let about = self.facts().filter(|(_, predicate)| {
            matches!(predicate, Predicate::Name(subject, _) if subjects.contains(subject))
        });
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

    /// Whether the filter drops every sample that is not a wait.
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
