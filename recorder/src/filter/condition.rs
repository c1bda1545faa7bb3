//! A condition: an expression whose comparisons are bound to terms, and whose negations are pushed
//! down to the leaves.

use recorder_common::field::Field;
use recorder_common::program::{Step, Test};

use super::FilterContext;
use super::bind::{Bound, bind};
use super::error::Fault;
use super::predicate::Predicate;
use super::syntax::{Expression, Shape};
use super::terms::Term;

/// Where the value that a leaf tests comes from.
#[derive(Clone, Debug)]
pub enum Source {
    Term(&'static Term),
    /// A predicate, whose result is the sample's fact with this number.
    Fact(u8, Box<Predicate>),
}

#[derive(Clone, Debug)]
pub struct Leaf {
    pub source: Source,
    pub test: Test,
    pub text: String,
}

#[derive(Clone, Debug)]
pub enum Condition {
    Leaf(Leaf),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

impl Condition {
    /// `facts` is the next free fact number.
    pub fn new(
        node: &Expression,
        negated: bool,
        context: &dyn FilterContext,
        facts: &mut usize,
    ) -> Result<Self, Fault> {
        let mut each = |parts: &[Expression]| {
            parts
                .iter()
                .map(|part| Self::new(part, negated, context, facts))
                .collect::<Result<_, _>>()
        };
        let comparison = match (&node.shape, negated) {
            (Shape::All(parts), false) | (Shape::Any(parts), true) => {
                return each(parts).map(Self::All);
            }
            (Shape::Any(parts), false) | (Shape::All(parts), true) => {
                return each(parts).map(Self::Any);
            }
            (Shape::Not(inner), _) => return Self::new(inner, !negated, context, facts),
            (Shape::Test(comparison), _) => comparison,
        };
        let (source, test) = match bind(comparison, context)? {
            Bound::Number(term, test) => (Source::Term(term), test),
            Bound::Fact { predicate, negated } => {
                let number = *facts;
                *facts += 1;
                let field = Field::FACTS[number / 64];
                let mask = 1 << (number % 64);
                (
                    Source::Fact(number as u8, predicate.into()),
                    Test { field, mask, low: mask, span: 0, negated },
                )
            }
        };
        let text = if negated { format!("!({comparison})") } else { comparison.to_string() };
        Ok(Self::Leaf(Leaf {
            source,
            test: Test { negated: test.negated != negated, ..test },
            text,
        }))
    }

    pub fn leaves(&self) -> Vec<&Leaf> {
        match self {
            Self::Leaf(leaf) => vec![leaf],
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::leaves).collect(),
        }
    }

    /// The condition in C's syntax. `None` if `text_of` returns `None` for any leaf.
    pub fn render(&self, text_of: &dyn Fn(&Leaf) -> Option<String>) -> Option<String> {
        let (parts, join) = match self {
            Self::Leaf(leaf) => return text_of(leaf),
            Self::All(parts) => (parts, " && "),
            Self::Any(parts) => (parts, " || "),
        };
        Some(format!(
            "({})",
            parts.iter().map(|part| part.render(text_of)).collect::<Option<Vec<_>>>()?.join(join)
        ))
    }

    /// Compiles the condition to postfix steps. The longest operand goes first. Every later operand
    /// is then at most half of the whole, so the evaluator's stack grows with the logarithm of the
    /// number of tests, however deeply they nest.
    pub fn steps(&self) -> Vec<Step> {
        let (parts, join) = match self {
            Self::Leaf(leaf) => return vec![Step::test(leaf.test)],
            Self::All(parts) => (parts, Step::AND),
            Self::Any(parts) => (parts, Step::OR),
        };
        let mut operands: Vec<_> = parts.iter().map(Self::steps).collect();
        operands.sort_by_key(|steps| std::cmp::Reverse(steps.len()));
        for steps in operands.iter_mut().skip(1) {
            steps.push(join);
        }
        operands.concat()
    }
}
