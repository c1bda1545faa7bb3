//! The filter language: text to a typed condition to the program that `recorder-common` evaluates.

mod error;
mod numeric;
mod syntax;
pub mod terms;
#[cfg(test)]
mod tests;

use recorder_common::field::Field;
use recorder_common::program::{Program, Step, Test};

pub use error::Error;
use error::Fault;
use syntax::{Comparison, Expression, Operator, Shape};
use terms::{TERMS, Term};

use crate::format::note::MAX_TEXT_BYTES;
use crate::text::nearest;

/// What a filter's words refer to.
pub trait Scope {
    /// The id of the cgroup at `path`, or why there is none.
    fn cgroup_id(&self, path: &str) -> Result<u64, String>;
}

/// An expression with negation pushed down into its tests.
#[derive(Clone, Debug)]
enum Condition {
    Test(&'static Term, Test),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

/// A part of a filter that every kept sample satisfies.
#[derive(Clone, Debug)]
pub struct Clause {
    pub text: String,
    condition: Condition,
}

#[derive(Clone, Debug)]
pub struct Filter {
    /// As the user typed it.
    pub texts: Vec<String>,
    pub clauses: Vec<Clause>,
}

impl Filter {
    /// The filter that keeps what all of `texts` keep.
    pub fn new(texts: &[String], scope: &dyn Scope) -> Result<Self, Error> {
        let mut filter = Self { texts: texts.to_vec(), clauses: Vec::new() };
        let mut tests = 0;
        for text in texts {
            let parsed = if text.len() > MAX_TEXT_BYTES {
                let limit = MAX_TEXT_BYTES >> 10;
                Err(Fault::new(
                    &(0..0),
                    format!("a filter is at most {limit} KiB long; shorten it"),
                ))
            } else {
                syntax::parse(text, &mut tests)
            };
            parsed
                .and_then(|expression| filter.add_clauses(text, &expression, scope))
                .map_err(|fault| Error { text: text.clone(), fault })?;
        }
        Ok(filter)
    }

    fn add_clauses(
        &mut self,
        text: &str,
        node: &Expression,
        scope: &dyn Scope,
    ) -> Result<(), Fault> {
        if let Shape::All(parts) = &node.shape {
            return parts.iter().try_for_each(|part| self.add_clauses(text, part, scope));
        }
        let condition = Condition::new(node, false, scope)?;
        self.clauses.push(Clause { text: text[node.span.clone()].to_owned(), condition });
        Ok(())
    }

    /// The term of each test.
    pub fn terms(&self) -> Vec<&'static Term> {
        let mut terms = Vec::new();
        self.clauses.iter().for_each(|clause| clause.condition.collect_terms(&mut terms));
        terms
    }

    pub fn program(&self) -> Box<Program> {
        let mut steps = Vec::new();
        for (index, clause) in self.clauses.iter().enumerate() {
            steps.extend(clause.condition.steps());
            steps.push(Step::require(index as u32));
        }
        let mut program = Box::new(Program::EMPTY);
        for step in steps {
            program.push(step).expect("the parser limits the number of tests");
        }
        program
    }
}

impl Condition {
    fn new(node: &Expression, negated: bool, scope: &dyn Scope) -> Result<Self, Fault> {
        let each = |parts: &[Expression]| {
            parts.iter().map(|part| Self::new(part, negated, scope)).collect::<Result<_, _>>()
        };
        Ok(match (&node.shape, negated) {
            (Shape::Not(inner), _) => Self::new(inner, !negated, scope)?,
            (Shape::All(parts), false) | (Shape::Any(parts), true) => Self::All(each(parts)?),
            (Shape::Any(parts), false) | (Shape::All(parts), true) => Self::Any(each(parts)?),
            (Shape::Test(comparison), _) => {
                let (term, test) = bind(comparison, scope)?;
                Self::Test(term, if negated { numeric::negate(test) } else { test })
            }
        })
    }

    fn collect_terms(&self, terms: &mut Vec<&'static Term>) {
        match self {
            Self::Test(term, _) => terms.push(term),
            Self::All(parts) | Self::Any(parts) => {
                parts.iter().for_each(|p| p.collect_terms(terms))
            }
        }
    }

    /// The longest operand goes first. Every later one is then at most half of the whole, so the
    /// evaluator's stack grows with the logarithm of the number of tests, however deep they nest.
    fn steps(&self) -> Vec<Step> {
        let (parts, join) = match self {
            Self::Test(_, test) => return vec![Step::test(*test)],
            Self::All(parts) => (parts, Step::AND),
            Self::Any(parts) => (parts, Step::OR),
        };
        let mut operands: Vec<_> = parts.iter().map(Self::steps).collect();
        operands.sort_by_key(|steps| std::cmp::Reverse(steps.len()));
        operands.iter_mut().skip(1).for_each(|steps| steps.push(join));
        operands.concat()
    }
}

fn bind(comparison: &Comparison, scope: &dyn Scope) -> Result<(&'static Term, Test), Fault> {
    let Comparison { term: name, operator, value } = comparison;
    let Some(term) = Term::named(&name.text) else {
        let names = TERMS.iter().flat_map(|term| term.names.iter().copied());
        let hint = match nearest(&name.text, names.clone()) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None => format!("the terms are {}", names.collect::<Vec<_>>().join(", ")),
        };
        return Err(Fault::new(&name.span, format!("unknown term `{}`; {hint}", name.text)));
    };
    let is_id = !value.quoted && crate::quantity::integer(&value.text).is_some();
    if term.field != Field::Cgroup || is_id {
        return Ok((term, numeric::test(term, comparison)?));
    }
    if !matches!(operator, Operator::Equal | Operator::NotEqual) {
        return Err(Fault::new(&name.span, "compare a cgroup's path with `==` or `!=`"));
    }
    let id = scope.cgroup_id(&value.text).map_err(|why| Fault::new(&value.span, why))?;
    Ok((term, Test { negated: *operator == Operator::NotEqual, ..numeric::between(term, id, id) }))
}
