//! Tests on labels. A label's type is known only from each value, so a test is for text and for
//! numbers alike, as far as its operator and its operand allow.

use recorder_common::labels::matching::{LabelTest, Name, NumberTest, TEXT_WORDS, text};
use zerocopy::IntoBytes;

use super::error::Fault;
use super::predicate::{FieldTest, Pattern};
use super::syntax::{Comparison, Operator};
use crate::format::labels::{Declared, Selector, Value};
use crate::format::tracing::FieldValue;

/// What comes before a label's name in a term.
pub const PREFIX: &str = "label.";

#[derive(Clone, Debug)]
pub struct LabelPredicate {
    pub selector: Selector,
    pattern: Option<Pattern>,
    number: Option<FieldTest>,
}

impl LabelPredicate {
    /// Also returns whether the test is to be negated.
    pub(super) fn new(
        name: &str,
        comparison: &Comparison,
        declared: &[Declared],
    ) -> Result<(Self, bool), Fault> {
        let selector = Selector::named(name, declared)
            .map_err(|why| Fault::new(&comparison.term.span, why))?;
        let number = || FieldTest::of_numbers(comparison, (i64::MIN.into(), u64::MAX.into()));
        let (pattern, number, negated) = match comparison.operator {
            Operator::Equal | Operator::NotEqual | Operator::Matches | Operator::NotMatches => {
                let (pattern, negated) = Pattern::new(comparison)?;
                (Some(pattern), number().ok(), negated)
            }
            _ => (None, Some(number()?), false),
        };
        Ok((Self { selector, pattern, number: number.map(|(test, _)| test) }, negated))
    }

    /// `None` if the value is unknown. No test holds for a label without a value.
    pub fn holds(&self, value: Value) -> Option<bool> {
        let number = match value {
            Value::Unknown | Value::Other => return None,
            Value::None => return Some(false),
            Value::Signed(number) => Some(number.into()),
            Value::Unsigned(number) | Value::Hex(number) => Some(number.into()),
            Value::Text(_) if self.pattern.is_some() => None,
            // All of a goroutine's labels are text.
            Value::Text(text) => str::from_utf8(text).ok().and_then(|text| text.parse().ok()),
        };
        Some(match (number, &self.number, &self.pattern) {
            (Some(number), Some(test), _) => test.holds(FieldValue::Number(number)),
            (_, _, Some(pattern)) => pattern.matches(&value.text()?),
            _ => false,
        })
    }

    /// The test for the eBPF program, which is to set `fact`. `None` if it cannot know the label.
    pub fn for_kernel(&self, fact: u8) -> Option<LabelTest> {
        let mut name = Name { label: self.selector.label.into(), ..Name::default() };
        if let Some(key) = &self.selector.key {
            name.key.as_mut_bytes().get_mut(..key.len())?.copy_from_slice(key);
            name.key_len = key.len() as u64 + 1;
        }
        let mut test = LabelTest { name, fact: fact.into(), ..LabelTest::default() };
        if let Some(number) = &self.number {
            let ranges = [(i64::MIN.into(), i64::MAX.into()), (0, u64::MAX.into())];
            (test.has_numbers, test.numbers) = (1, ranges.map(|range| number_test(number, range)));
        }
        if let Some(pattern) = &self.pattern {
            let (front, rest) = pattern.split_at_wildcard();
            let len = front.len().min(8 * TEXT_WORDS);
            test.words.as_mut_bytes()[..len].copy_from_slice(&front.as_bytes()[..len]);
            test.masks.as_mut_bytes()[..len].fill(0xff);
            test.text_len = len as u64;
            test.text = match rest {
                "" if len == front.len() => text::HOLDS_IF_ALL,
                "*" if len == front.len() => text::HOLDS,
                _ => text::UNDECIDED,
            };
        }
        Some(test)
    }
}

/// The same test on the bits of a number that lies from `least` to `most`.
fn number_test(test: &FieldTest, (least, most): (i128, i128)) -> NumberTest {
    let never = NumberTest { mask: 0, low: 0, span: 0, is_negated: 1 };
    match *test {
        FieldTest::Between(low, high) if low.max(least) <= high.min(most) => {
            let (low, high) = (low.max(least), high.min(most));
            NumberTest { mask: u64::MAX, low: low as u64, span: (high - low) as u64, is_negated: 0 }
        }
        FieldTest::AnyBit(bits) => NumberTest { mask: bits as u64, ..never },
        _ => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filter::syntax::{Shape, parse};

    fn predicate(text: &str) -> LabelPredicate {
        let Shape::Test(comparison) = parse(text, &mut 0).unwrap().shape else { panic!("{text}") };
        let declared = [Declared { name: "x".into(), expression: "x".into() }];
        LabelPredicate::new("x", &comparison, &declared).unwrap().0
    }

    #[test]
    fn a_test_fits_the_type_of_each_value() {
        for (text, value, holds) in [
            ("x == 0x10", Value::Signed(16), Some(true)),
            ("x == 16", Value::Text(b"16"), Some(true)),
            ("x == 16", Value::Text(b"016"), Some(false)),
            ("x >= 500", Value::Text(b"503"), Some(true)),
            ("x >= 500", Value::Text(b"many"), Some(false)),
            ("x ~ \"0x1*\"", Value::Hex(16), Some(true)),
            ("x < 0", Value::Unsigned(u64::MAX), Some(false)),
            ("x == \"\"", Value::Text(b""), Some(true)),
            ("x ~ \"*\"", Value::None, Some(false)),
            ("x == \"\"", Value::Unknown, None),
        ] {
            assert_eq!(predicate(text).holds(value), holds, "{text} on {value:?}");
        }
    }

    #[test]
    fn the_kernels_test_of_a_number_agrees() {
        let tests =
            ["x == -1", "x < 0", "x > -2", "x in -3..=5", "x & 6", "x >= 0x8000000000000000"];
        for predicate in tests.map(predicate) {
            let numbers = predicate.for_kernel(0).unwrap().numbers;
            for bits in [0, 1, 4, 5, 6, i64::MAX, i64::MIN, -1, -2, -3, -4].map(|it| it as u64) {
                let values = [Value::Signed(bits as i64), Value::Unsigned(bits)];
                let in_kernel = numbers.map(|test| Some(test.holds_for(bits)));
                assert_eq!(in_kernel, values.map(|it| predicate.holds(it)), "{predicate:?} {bits}");
            }
        }
    }
}
