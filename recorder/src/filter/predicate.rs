//! Predicates: the tests on names, labels, cgroup paths and tracepoint fields, which the compiled program
//! cannot evaluate itself. Userspace evaluates a predicate, and the program gets its result as a
//! fact. A test on a number needs none of this, and is a `Term`.

use super::error::Fault;
use super::label::LabelPredicate;
use super::syntax::{Comparison, Operator};
use crate::format::tracing::{FieldValue, TraceField};
use crate::glob::Glob;
use crate::quantity;

/// The kind of name that a predicate tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Comm,
    Dso,
    Sym,
    Stack,
}

pub const SUBJECTS: [(&str, Subject); 4] = [
    ("comm", Subject::Comm),
    ("dso", Subject::Dso),
    ("sym", Subject::Sym),
    ("stack", Subject::Stack),
];

#[derive(Clone, Debug)]
pub struct Pattern {
    pub text: String,
    /// `None` for an exact name.
    glob: Option<Glob>,
}

impl Pattern {
    /// Also returns whether the test is negated, by `!=` or `!~`.
    pub(super) fn new(comparison: &Comparison) -> Result<(Self, bool), Fault> {
        let Comparison { term, operator, value } = comparison;
        let glob = match operator {
            Operator::Equal | Operator::NotEqual => None,
            Operator::Matches | Operator::NotMatches => {
                Some(Glob::new(&value.text).map_err(|why| Fault::new(&value.span, why))?)
            }
            _ => {
                let message = format!(
                    "`{}` is a name: compare it with `==`, `!=`, `~`, `!~` or `in {{...}}`",
                    term.text
                );
                return Err(Fault::new(&term.span, message));
            }
        };
        Ok((
            Self { text: value.text.clone(), glob },
            matches!(operator, Operator::NotEqual | Operator::NotMatches),
        ))
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.glob.as_ref().map_or(self.text.as_bytes() == name, |glob| glob.matches(name))
    }

    /// The text that every match begins with, and the rest of the pattern.
    pub fn split_at_wildcard(&self) -> (&str, &str) {
        let wildcard = self.text.find(['*', '?', '[', '\\']).filter(|_| self.is_glob());
        self.text.split_at(wildcard.unwrap_or(self.text.len()))
    }

    pub fn is_glob(&self) -> bool {
        self.glob.is_some()
    }
}

/// A test on a tracepoint's field.
#[derive(Clone, Debug)]
pub enum FieldTest {
    Between(i128, i128),
    AnyBit(i128),
    Text(Pattern),
}

#[derive(Clone, Debug)]
pub enum Predicate {
    Name(Subject, Pattern),
    /// The task is in the cgroup that has `path` at the time of the sample. With `subtree`, its
    /// descendants count too.
    Cgroup {
        path: String,
        subtree: bool,
    },
    Field(TraceField, FieldTest),
    Label(LabelPredicate),
}

impl FieldTest {
    /// Also returns whether the test is to be negated.
    pub(super) fn new(field: &TraceField, comparison: &Comparison) -> Result<(Self, bool), Fault> {
        let term = &comparison.term;
        if field.is_text() {
            return Pattern::new(comparison)
                .map(|(pattern, negated)| (Self::Text(pattern), negated));
        }
        if !field.is_number() {
            return Err(Fault::new(
                &term.span,
                format!("`{}` is an array, which cannot be tested; use another field", term.text),
            ));
        }
        Self::of_numbers(comparison, bounds(field))
    }

    /// Like [`Self::new`], for numbers from `least` to `most`.
    pub(super) fn of_numbers(
        comparison: &Comparison,
        (least, most): (i128, i128),
    ) -> Result<(Self, bool), Fault> {
        let Comparison { term, operator, value } = comparison;
        let number = |word: &super::syntax::Word| {
            let (sign, digits) =
                word.text.strip_prefix('-').map_or((1, &word.text[..]), |digits| (-1, digits));
            let (magnitude, _) = quantity::parse(digits)
                .map_err(|error| Fault::new(&word.span, format!("`{}` {error}", word.text)))?;
            // For an unsigned field, a negative number wraps around, as in C.
            let number = sign * i128::from(magnitude);
            Ok::<_, Fault>(if number < 0 && least == 0 && -number <= most {
                most + 1 + number
            } else {
                number
            })
        };
        let value = number(value)?;
        Ok(match operator {
            Operator::Equal | Operator::NotEqual => {
                (Self::Between(value, value), *operator == Operator::NotEqual)
            }
            Operator::Less => (Self::Between(least, value - 1), false),
            Operator::LessOrEqual => (Self::Between(least, value), false),
            Operator::Greater => (Self::Between(value + 1, most), false),
            Operator::GreaterOrEqual => (Self::Between(value, most), false),
            Operator::AnyBit => (Self::AnyBit(value), false),
            Operator::Range { end, inclusive } => {
                let last = number(end)? - i128::from(!inclusive);
                if last < value {
                    return Err(Fault::empty_range(&comparison.value.span, &end.span));
                }
                (Self::Between(value, last), false)
            }
            _ => {
                return Err(Fault::new(
                    &term.span,
                    format!("`{}` is a number: compare it with `==`, `<`, `&` or `in`", term.text),
                ));
            }
        })
    }

    pub fn holds(&self, value: FieldValue) -> bool {
        match (self, value) {
            (Self::Between(low, high), FieldValue::Number(number)) => {
                (*low..=*high).contains(&number)
            }
            (Self::AnyBit(bits), FieldValue::Number(number)) => number & bits != 0,
            (Self::Text(pattern), FieldValue::Text(text)) => pattern.matches(text),
            _ => false,
        }
    }

    /// The test as a tracepoint's event filter in the kernel. `None` if it would mean something
    /// else there: the kernel truncates constants to the field's width, reads `char *` fields as
    /// strings, and interprets some globs differently.
    pub fn for_event_filter(&self, field: &TraceField) -> Option<String> {
        let name = &field.name;
        let fits = |number: &i128| (bounds(field).0..=bounds(field).1).contains(number);
        match self {
            Self::Text(Pattern { text, glob }) => {
                // The kernel compares a glob that starts with a digit as plain text, and takes a
                // leading `!` for negation. Its strings are limited to 256 bytes.
                let is_odd_glob = text.starts_with(|c: char| c.is_ascii_digit() || c == '!')
                    || text.contains(['[', '\\']);
                let is_plain = (1..200).contains(&text.len())
                    && text.is_ascii()
                    && !text.contains(['"', '\0']);
                let operator = if glob.is_some() { "~" } else { "==" };
                (is_plain && !(glob.is_some() && is_odd_glob))
                    .then(|| format!("{name} {operator} \"{text}\""))
            }
            _ if field.declared.contains("char *") => None,
            Self::Between(low, high) if !fits(low) || !fits(high) => None,
            Self::Between(low, high) if low == high => Some(format!("{name} == {low}")),
            Self::Between(low, high) => Some(format!("{name} >= {low} && {name} <= {high}")),
            Self::AnyBit(bits) => fits(bits).then(|| format!("{name} & {bits}")),
        }
    }
}

/// The least and the greatest value of a numeric field.
fn bounds(field: &TraceField) -> (i128, i128) {
    let values = 1i128 << (8 * field.size);
    if field.signed { (-values / 2, values / 2 - 1) } else { (0, values - 1) }
}
