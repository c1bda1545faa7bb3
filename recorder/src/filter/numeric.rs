//! Reduces a comparison of a numeric term to the evaluator's one kind of test.

use recorder_common::field::Field;
use recorder_common::program::Test;

use super::error::Fault;
use super::syntax::{Comparison, Operator, Word};
use super::terms::Term;
use crate::near_misses::nearest;
use crate::quantity::{self, Unit};

pub fn test(term: &Term, comparison: &Comparison) -> Result<Test, Fault> {
    let value = number(term, &comparison.value)?;
    let between = |low, high| between(term, low, high);
    Ok(match &comparison.operator {
        Operator::Equal => between(value, value),
        Operator::NotEqual => negate(between(value, value)),
        Operator::LessOrEqual => between(0, value),
        Operator::Greater => negate(between(0, value)),
        Operator::GreaterOrEqual => between(value, u64::MAX),
        Operator::Less => negate(between(value, u64::MAX)),
        Operator::AnyBit => {
            let mask = deposit(value, term.mask);
            let is_symbol = term.symbol(&comparison.value.text).is_some();
            match term.names[0] {
                // The values of these terms are an enumeration, not a set of bits.
                "mem_lvl" | "mem_hops" | "state" if is_symbol => between(value, value),
                // All of a symbolic value's bits must be set: `l1_hit` is two bits, and `l1_miss`
                // shares one of them.
                _ if is_symbol => {
                    Test { field: term.field, mask, low: mask, span: 0, negated: false }
                }
                _ => Test { field: term.field, mask, low: 0, span: 0, negated: true },
            }
        }
        Operator::Range { end, inclusive } => {
            let last = number(term, end)?.checked_sub((!inclusive).into());
            let Some(last) = last.filter(|&last| last >= value) else {
                return Err(Fault::empty_range(&comparison.value.span, &end.span));
            };
            between(value, last)
        }
        Operator::Matches | Operator::NotMatches | Operator::Under => {
            let message =
                format!("`{}` is a number: compare it with `==`, `<`, `&` or `in`", term.names[0]);
            return Err(Fault::new(&comparison.term.span, message));
        }
    })
}

pub fn negate(test: Test) -> Test {
    Test { negated: !test.negated, ..test }
}

/// The test that the term's value is in `low..=high`.
pub fn between(term: &Term, low: u64, high: u64) -> Test {
    let Term { field, mask, .. } = *term;
    let largest = u64::MAX >> mask.count_zeros();
    if low > largest {
        return Test { field, mask: 0, low: 0, span: 0, negated: true };
    }
    let (low, high) = (deposit(low, mask), deposit(high.min(largest), mask));
    Test { field, mask, low, span: high - low, negated: false }
}

/// Spreads the low bits of `value` over the set bits of `mask`, like x86's `pdep`. This preserves
/// the order of values.
fn deposit(value: u64, mask: u64) -> u64 {
    let positions = (0..64).filter(|bit| mask >> bit & 1 != 0);
    positions.enumerate().map(|(from, to)| (value >> from & 1) << to).sum()
}

fn number(term: &Term, word: &Word) -> Result<u64, Fault> {
    if let Some(value) = term.symbol(&word.text) {
        return Ok(value);
    }
    let name = term.names[0];
    let text = &word.text;
    let message = match quantity::parse(text) {
        Ok((_, Unit::Time)) if !matches!(term.field, Field::Time | Field::Period | Field::Wait) => {
            format!("`{name}` is not a time; drop the unit")
        }
        Ok((_, Unit::Size)) if matches!(term.field, Field::Time | Field::Wait) => {
            "a time takes ns, us, ms or s".into()
        }
        Ok((value, _)) => return Ok(value),
        Err(quantity::Error::Malformed) if !term.symbols.is_empty() => {
            let names: Vec<_> = term.symbols.iter().map(|symbol| symbol.0).collect();
            let hint = nearest(text, &names).map(|name| format!(" (did you mean `{name}`?)"));
            let hint = hint.unwrap_or_default();
            let names = names.join(", ");
            format!("`{name}` has no value `{text}`{hint}; use a number or one of {names}")
        }
        Err(error) => format!("`{text}` {error}"),
    };
    Err(Fault::new(&word.span, message))
}
