//! The compiled filter and its evaluator.
//!
//! A filter is a conjunction of clauses. Each clause is a postfix expression over tests, with
//! negation pushed down into the tests. Evaluation is one forward pass over a stack of bits. Only
//! the end of a clause branches on sample data, so the verifier's work is linear in the length.

use zerocopy::{Immutable, IntoBytes};

use crate::field::{Field, Values};

/// The most tests that one filter holds.
pub const MAX_TESTS: usize = 256;

/// Each test is followed, sooner or later, by one step that consumes its result.
pub const MAX_STEPS: usize = 2 * MAX_TESTS;

/// `low <= value & mask <= low + span`, or its negation. Every comparison compiles to this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub field: Field,
    pub mask: u64,
    pub low: u64,
    pub span: u64,
    pub negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(u8)]
enum Operation {
    Test,
    And,
    Or,
    Require,
}

/// One instruction of a [`Program`].
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Step {
    mask: u64,
    low: u64,
    span: u64,
    /// Which clause a `Require` ends.
    clause: u32,
    operation: Operation,
    slot: u8,
    negated: u8,
    padding: u8,
}

impl Step {
    /// Replaces the top two results with their conjunction.
    pub const AND: Self = Self::bare(Operation::And);
    /// Replaces the top two results with their disjunction.
    pub const OR: Self = Self::bare(Operation::Or);

    const fn bare(operation: Operation) -> Self {
        Self { mask: 0, low: 0, span: 0, clause: 0, operation, slot: 0, negated: 0, padding: 0 }
    }

    /// Pushes the result of a test. The stack holds 64 results.
    pub const fn test(test: Test) -> Self {
        let Test { field, mask, low, span, negated } = test;
        let (slot, negated) = (field as u8, negated as u8);
        Self { mask, low, span, slot, negated, ..Self::bare(Operation::Test) }
    }

    /// Pops a result. If it is false, drops the sample and gives `clause` as the reason.
    pub const fn require(clause: u32) -> Self {
        Self { clause, ..Self::bare(Operation::Require) }
    }
}

/// A filter's verdict on a sample. No variant has data: the compiler would copy that data for the
/// other variants too, from an unset register, which the verifier refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// A clause is false, whatever the unknown fields hold.
    Drop,
    /// The answer depends on an unknown field.
    Undecided,
}

/// A compiled filter. The empty program keeps everything.
#[derive(Clone, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub struct Program {
    len: u64,
    steps: [Step; MAX_STEPS],
}

/// The program has no room for another step.
#[derive(Debug)]
pub struct Full;

impl Program {
    pub const EMPTY: Self = Self { len: 0, steps: [Step::bare(Operation::Test); MAX_STEPS] };

    pub fn push(&mut self, step: Step) -> Result<(), Full> {
        *self.steps.get_mut(self.len as usize).ok_or(Full)? = step;
        self.len += 1;
        Ok(())
    }

    /// The least value of `field` with which a sample may be kept, whatever its other fields hold.
    pub fn least_kept(&self, field: Field) -> u64 {
        if self.tests_of(field).any(|test| test.mask != u64::MAX) {
            return 0;
        }
        let may_be_kept = |value: &u64| {
            let mut values = Values::default();
            values.set(field, *value);
            !matches!(self.evaluate(&values), Verdict::Drop)
        };
        self.edges(field).chain([0]).filter(may_be_kept).min().unwrap_or(u64::MAX)
    }

    fn tests_of(&self, field: Field) -> impl Iterator<Item = &Step> {
        let steps = self.steps.iter().take(self.len as usize);
        steps.filter(move |step| step.operation == Operation::Test && step.slot == field as u8)
    }

    /// The only values of `field` at which the verdict can change, if no test masks that field.
    fn edges(&self, field: Field) -> impl Iterator<Item = u64> {
        self.tests_of(field).flat_map(|it| [it.low, it.low.wrapping_add(it.span).wrapping_add(1)])
    }

    /// Evaluates the filter on a sample whose `field` may still grow, such as the length of a wait
    /// that is not over. `None` if the verdict depends on how far it grows.
    pub fn evaluate_growing(&self, field: Field, values: &Values) -> Option<Verdict> {
        let mut values = values.clone();
        let verdict = self.evaluate(&values);
        let Some(least) = values.field(field) else { return Some(verdict) };
        let has_same_verdict = |value| {
            values.set(field, value);
            self.evaluate(&values) == verdict
        };
        let is_settled = self.tests_of(field).all(|test| test.mask == u64::MAX)
            && self.edges(field).filter(|&edge| edge > least).all(has_same_verdict);
        is_settled.then_some(verdict)
    }

    /// Evaluates the filter in three-valued logic.
    #[inline(always)]
    pub fn evaluate(&self, values: &Values) -> Verdict {
        self.explain(values, &mut 0)
    }

    /// Like [`Self::evaluate`], but for a drop it sets `clause` to the first clause that is false.
    #[inline(always)]
    pub fn explain(&self, values: &Values, clause: &mut u32) -> Verdict {
        let mut results = Results::START;
        for step in self.steps.iter().take(self.len as usize) {
            if !results.apply(step, values) {
                *clause = step.clause;
                return Verdict::Drop;
            }
        }
        results.verdict()
    }

    #[inline(always)]
    pub fn steps(&self) -> u64 {
        self.len
    }

    /// Runs only the step at `index`. It is for a changeable filter, whose steps the verifier
    /// cannot follow all in one function.
    #[inline(always)]
    pub fn advance(&self, index: u64, values: &Values, progress: Progress) -> Progress {
        let (step, mut results) = (&self.steps[index as usize % MAX_STEPS], progress.results());
        if !results.apply(step, values) {
            return Progress(Progress::DROPPED | u64::from(step.clause));
        }
        Progress(results.may & 0xffff | (results.must & 0xffff) << 16 | results.certain << 32)
    }
}

/// Two stacks of bits, with the top in bit 0: the results that may be true, and those that must be.
struct Results {
    may: u64,
    must: u64,
    /// 1 while every clause so far is certain to hold.
    certain: u64,
}

impl Results {
    const START: Self = Self { may: 0, must: 0, certain: 1 };

    /// Returns whether the sample can still be kept.
    #[inline(always)]
    fn apply(&mut self, step: &Step, values: &Values) -> bool {
        let Self { may, must, .. } = *self;
        (self.may, self.must) = match step.operation {
            Operation::Test => {
                let (value, known) = values.get(step.slot, step.mask);
                let outside = exceeds(value.wrapping_sub(step.low), step.span);
                let holds = outside ^ 1 ^ u64::from(step.negated);
                (may << 1 | holds | (known ^ 1), must << 1 | holds & known)
            }
            Operation::And => (may >> 1 & (may | !1), must >> 1 & (must | !1)),
            Operation::Or => (may >> 1 | may & 1, must >> 1 | must & 1),
            Operation::Require if may & 1 == 0 => return false,
            Operation::Require => {
                self.certain &= must;
                (may >> 1, must >> 1)
            }
        };
        true
    }

    #[inline(always)]
    fn verdict(&self) -> Verdict {
        if self.certain == 1 { Verdict::Keep } else { Verdict::Undecided }
    }
}

/// The state of an evaluation, packed in one word. No compiled filter stacks more than sixteen
/// results.
#[derive(Clone, Copy)]
pub struct Progress(pub u64);

impl Progress {
    pub const START: Self = Self(1 << 32);
    /// Set once the sample is dropped. The low 32 bits are then the number of the false clause.
    const DROPPED: u64 = 1 << 33;

    #[inline(always)]
    fn results(self) -> Results {
        Results { may: self.0 & 0xffff, must: self.0 >> 16 & 0xffff, certain: self.0 >> 32 & 1 }
    }

    #[inline(always)]
    pub fn has_dropped(self) -> bool {
        self.0 & Self::DROPPED != 0
    }

    /// The outcome, as from [`Program::explain`]. Call it after the last step or after a drop.
    #[inline(always)]
    pub fn explain(self, clause: &mut u32) -> Verdict {
        *clause = self.0 as u32;
        if self.has_dropped() { Verdict::Drop } else { self.results().verdict() }
    }
}

/// 1 if `a > b`, else 0: the borrow of `b - a`. eBPF can only compare by jumping, and each jump
/// on sample data doubles the paths that the verifier has to consider.
#[inline(always)]
pub fn exceeds(a: u64, b: u64) -> u64 {
    (!b & a | !(b ^ a) & b.wrapping_sub(a)) >> 63
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_one(field: Field) -> Step {
        Step::test(Test { field, mask: u64::MAX, low: 1, span: 0, negated: false })
    }

    fn verdict(join: Step, cpu: Option<u64>, pid: Option<u64>) -> Verdict {
        let mut program = Program::EMPTY;
        for step in [is_one(Field::Cpu), is_one(Field::Pid), join, Step::require(7)] {
            program.push(step).unwrap();
        }
        let mut values = Values::default();
        for (field, value) in [(Field::Cpu, cpu), (Field::Pid, pid)] {
            if let Some(value) = value {
                values.set(field, value);
            }
        }
        let mut clause = 0;
        let verdict = program.explain(&values, &mut clause);
        assert_eq!(clause, if verdict == Verdict::Drop { 7 } else { 0 });
        let stepwise =
            (0..4).fold(Progress::START, |so_far, at| program.advance(at, &values, so_far));
        assert_eq!(stepwise.explain(&mut clause), verdict);
        verdict
    }

    #[test]
    fn an_unknown_field_matters_only_when_the_answer_depends_on_it() {
        assert_eq!(verdict(Step::AND, Some(0), None), Verdict::Drop);
        assert_eq!(verdict(Step::AND, Some(1), None), Verdict::Undecided);
        assert_eq!(verdict(Step::AND, Some(1), Some(1)), Verdict::Keep);
        assert_eq!(verdict(Step::OR, None, Some(1)), Verdict::Keep);
        assert_eq!(verdict(Step::OR, None, Some(0)), Verdict::Undecided);
        assert_eq!(verdict(Step::OR, Some(0), Some(0)), Verdict::Drop);
    }

    #[test]
    fn a_growing_value_has_a_verdict_only_once_it_has_passed_every_bound() {
        let mut program = Program::EMPTY;
        let test = Test { field: Field::Wait, mask: u64::MAX, low: 10, span: 10, negated: false };
        for step in [Step::test(test), Step::require(0)] {
            program.push(step).unwrap();
        }
        let verdict = |length| {
            let mut values = Values::default();
            values.set(Field::Wait, length);
            program.evaluate_growing(Field::Wait, &values)
        };
        assert_eq!([9, 10, 20, 21].map(verdict), [None, None, None, Some(Verdict::Drop)]);
    }

    #[test]
    fn exceeds_is_unsigned_greater_than() {
        let edges = [0, 1, 2, (1 << 63) - 1, 1 << 63, (1 << 63) + 1, u64::MAX - 1, u64::MAX];
        for a in edges {
            for b in edges {
                assert_eq!(exceeds(a, b), u64::from(a > b), "{a} > {b}");
            }
        }
    }
}
