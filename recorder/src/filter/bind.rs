//! Binds a comparison: looks up its term, and checks the operator and the value.

use recorder_common::field::Field;
use recorder_common::program::Test;

use super::error::Fault;
use super::label::{self, LabelPredicate};
use super::predicate::{FieldTest, Pattern, Predicate, SUBJECTS, Subject};
use super::syntax::{Comparison, Operator};
use super::terms::{TERMS, Term};
use super::{FilterContext, numeric};
use crate::near_misses::nearest;

/// The kernel truncates a thread's name to this many bytes.
const COMM_BYTES: usize = 15;

const NO_CGROUP_IDS_ADVICE: &str = "samples name no cgroup until some controller is enabled; write \
    +pids to cgroup.subtree_control at the root of the hierarchy";

/// A bound comparison: a numeric test, or a predicate whose result becomes a fact.
pub enum Bound {
    Number(&'static Term, Test),
    Fact { predicate: Predicate, negated: bool },
}

pub fn bind(comparison: &Comparison, context: &dyn FilterContext) -> Result<Bound, Fault> {
    let Comparison { term: typed, value, .. } = comparison;
    let fact = |predicate, negated| Ok(Bound::Fact { predicate, negated });
    if let Some(field) = context.tracepoint().and_then(|tracepoint| tracepoint.field(&typed.text)) {
        let (test, negated) = FieldTest::new(field, comparison)?;
        return fact(Predicate::Field(field.clone(), test), negated);
    }
    if let Some(name) = typed.text.strip_prefix(label::PREFIX) {
        let (test, negated) = LabelPredicate::new(name, comparison, context.labels())?;
        return fact(Predicate::Label(test), negated);
    }
    let name = &comparison.term_name()[..];
    if let Some(&(_, subject)) = SUBJECTS.iter().find(|(known, _)| *known == name) {
        let (pattern, negated) = Pattern::new(comparison)?;
        if subject == Subject::Comm && !pattern.is_glob() && pattern.text.len() > COMM_BYTES {
            let kept = &pattern.text[..pattern.text.floor_char_boundary(COMM_BYTES)];
            return Err(Fault::new(
                &value.span,
                format!("the kernel keeps {COMM_BYTES} bytes of a thread's name; write \"{kept}\""),
            ));
        }
        return fact(Predicate::Name(subject, pattern), negated);
    }
    let term = Term::named(name)
        .ok_or_else(|| Fault::new(&typed.span, unknown_term_message(&typed.text, context)))?;
    let is_id = !value.quoted
        && crate::quantity::integer(&value.text).is_some()
        && comparison.operator != Operator::Under;
    if term.field == Field::Cgroup && !is_id {
        cgroup(term, comparison, context)
    } else {
        Ok(Bound::Number(term, numeric::test(term, comparison)?))
    }
}

fn cgroup(
    term: &'static Term,
    comparison: &Comparison,
    context: &dyn FilterContext,
) -> Result<Bound, Fault> {
    let Comparison { term: typed, operator, value } = comparison;
    if !matches!(operator, Operator::Equal | Operator::NotEqual | Operator::Under) {
        return Err(Fault::new(&typed.span, "compare a cgroup's path with `==`, `!=` or `under`"));
    }
    let path = context.cgroup(&value.text).map_err(|why| Fault::new(&value.span, why))?;
    let subtree = *operator == Operator::Under;
    let negated = *operator == Operator::NotEqual;
    match context.cgroup_id(&path) {
        None => Ok(Bound::Fact { predicate: Predicate::Cgroup { path, subtree }, negated }),
        Some(_) if subtree => Err(Fault::new(&value.span, NO_CGROUP_IDS_ADVICE)),
        Some(id) => {
            log::warn!("`{path}` is not followed if it is made again: {NO_CGROUP_IDS_ADVICE}");
            Ok(Bound::Number(term, Test { negated, ..numeric::between(term, id, id) }))
        }
    }
}

/// The names of the terms that all events have, so without tracepoint fields.
pub fn term_names() -> impl Iterator<Item = &'static str> + Clone {
    SUBJECTS
        .iter()
        .map(|(name, _)| *name)
        .chain(TERMS.iter().flat_map(|term| term.names.iter().copied()))
}

/// The message for an unknown term.
fn unknown_term_message(typed: &str, context: &dyn FilterContext) -> String {
    let fields = context
        .tracepoint()
        .into_iter()
        .flat_map(|tracepoint| &tracepoint.fields)
        .map(|field| field.name.as_str());
    let names: Vec<&str> = fields.chain(term_names().map(|name| -> &str { name })).collect();
    if context.labels().iter().any(|label| label.name == typed) {
        return format!("`{typed}` is a label; write `{}{typed}`", label::PREFIX);
    }
    let event = context
        .tracepoint()
        .map(|found| format!(" for {}:{}", found.system, found.name))
        .unwrap_or_default();
    match nearest(typed, &names) {
        Some(nearest) => format!("unknown term `{typed}`{event}; did you mean `{nearest}`?"),
        None => format!("unknown term `{typed}`{event}; the terms are {}", names.join(", ")),
    }
}
