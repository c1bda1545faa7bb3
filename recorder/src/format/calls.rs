//! The ledger's data on the calls that `--calls` followed: totals, and the slowest calls.

use super::labels::{Entry, Value};
use super::note::Note;
use super::sample::as_words;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use zerocopy::IntoBytes;

use bytes::BytesMut;
pub use recorder_common::calls::Ending;
use recorder_common::calls::MAX_SUBJECTS;
use recorder_common::lengths::BUCKETS;

use super::ledger::{entry, sum};
use super::note::{Counter, put_increment};
use super::{Pid, Tid};

/// How many of the slowest calls a ledger remembers.
pub const MAX_RANKED: usize = 10_000;
/// How many values of labels it remembers for one subject. A recording has fewer.
const MAX_VALUES: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub pid: Pid,
    pub tid: Tid,
    pub start: u64,
    pub length: u64,
    pub ending: Ending,
    /// The index of its subject.
    pub subject: u32,
    /// Whether it began before `start`, at a time that is not known.
    pub began_earlier: bool,
}

impl Call {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.length)
    }

    /// Whether the call may have been longer than `length`.
    pub fn is_lower_bound(&self) -> bool {
        self.began_earlier || self.ending == Ending::Open
    }
}

/// Totals over one subject's calls. A file stores each as a [`Counter`], in increments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallFigures {
    /// How long the calls were followed for.
    pub watched_ns: u64,
    /// How often the probes fired.
    pub hits: u64,
    /// The estimated CPU time of those hits. 0 if it is not known.
    pub cost_ns: u64,
    /// Calls that were not followed, because the kernel's table was full.
    pub untracked: u64,
    /// Calls whose report from the kernel was lost.
    pub lost_reports: u64,
    /// Calls that were in progress when they were first seen. They are in `endings`, but not in
    /// `lengths`.
    pub already_running: u64,
    /// Calls that were left out because they were inside another, or with `--innermost` around one.
    pub nested: u64,
    /// Calls that returned after their thread had switched to another stack.
    pub resumed: u64,
    /// The number of calls for each [`Ending`].
    pub endings: [u64; Ending::ALL.len()],
    /// A histogram of the calls that have ended: for each bucket of lengths, their number and their
    /// summed length. It is either empty or has all buckets.
    pub lengths: Vec<[u64; 2]>,
}

impl CallFigures {
    /// Each figure, with the counter that stores it in a file.
    fn counters(&mut self) -> impl Iterator<Item = (Counter, &mut u64)> {
        self.lengths.resize(BUCKETS, [0; 2]);
        let Self {
            watched_ns,
            hits,
            cost_ns,
            untracked,
            lost_reports,
            already_running,
            nested,
            resumed,
            endings,
            lengths,
        } = self;
        let plain = (0..).zip([
            watched_ns,
            hits,
            cost_ns,
            untracked,
            lost_reports,
            already_running,
            nested,
            resumed,
        ]);
        let all = plain.chain((50..).zip(endings)).chain((100..).zip(lengths.as_flattened_mut()));
        all.map(|(number, total)| (Counter::of_calls(number), total))
    }

    pub fn add(&mut self, counter: Counter, amount: u64) {
        if let Some((_, total)) = self.counters().find(|found| found.0 == counter) {
            *total = total.saturating_add(amount);
        }
    }

    /// The figures of several subjects together.
    pub fn total<'a>(subjects: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut total = Self::default();
        for figures in subjects {
            let watched_ns = total.watched_ns.max(figures.watched_ns);
            for ((_, sum), (_, amount)) in total.counters().zip(figures.clone().counters()) {
                *sum = sum.saturating_add(*amount);
            }
            total.watched_ns = watched_ns;
        }
        total
    }

    /// Writes a note for each figure's increase since `earlier`.
    pub fn put_since(&mut self, earlier: &mut Self, subject: usize, out: &mut BytesMut) {
        for ((counter, total), (_, before)) in self.counters().zip(earlier.counters()) {
            put_increment(out, subject, counter, total.saturating_sub(*before));
        }
    }

    pub fn calls(&self) -> u64 {
        sum(self.endings)
    }

    /// The share of one CPU that the probes took.
    pub fn cost(&self) -> f64 {
        self.cost_ns as f64 / self.watched_ns.max(1) as f64
    }

    pub fn cost_warning(&self) -> Option<String> {
        (self.cost() > 0.05).then(|| {
            format!(
                "the probes of --calls cost the target about {:.0}% of a CPU; choose something that is \
                 called less often",
                100.0 * self.cost()
            )
        })
    }
}

/// A function or a span that `--calls` named.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub name: String,
    pub figures: CallFigures,
    /// The number of slow calls, including those that [`Calls::ranked`] has no room for.
    pub slow: u64,
    /// For each value of each label, as its entry, a histogram like [`CallFigures::lengths`].
    pub values: BTreeMap<Vec<u8>, Vec<[u64; 2]>>,
}

/// An increase of the calls of one subject that had one value of one label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallsOfValue<'a> {
    pub subject: usize,
    /// A process that had the value.
    pub pid: Pid,
    pub entry: &'a [u8],
    /// Three words for each bucket of lengths that has grown: its index, its calls and their length.
    pub buckets: &'a [u8],
}

impl CallsOfValue<'_> {
    /// Writes a note, unless the histogram `lengths` has no call.
    pub fn put(subject: usize, pid: Pid, entry: &[u8], lengths: &[[u64; 2]], out: &mut BytesMut) {
        let used = (0..).zip(lengths).filter(|(_, figures)| **figures != [0; 2]);
        let buckets =
            Vec::from_iter(used.map(|(bucket, &[calls, length])| [bucket, calls, length]));
        if !buckets.is_empty() {
            let buckets = buckets.as_bytes();
            Note::CallsOfValue(CallsOfValue { subject, pid, entry, buckets }).put(out);
        }
    }
}

impl Subject {
    pub fn add_calls_of_value(&mut self, calls: CallsOfValue) {
        let Some(entry) = Entry::all(calls.entry).next() else { return };
        let is_new = !self.values.contains_key(calls.entry);
        let value =
            if is_new && self.values.len() >= MAX_VALUES { Value::Other } else { entry.value() };
        let mut key = Vec::new();
        value.put(entry.header.label, 0, &mut key);
        let lengths = self.values.entry(key).or_insert_with(|| vec![[0; 2]; BUCKETS]);
        for [bucket, added @ ..] in as_words(calls.buckets).as_chunks::<3>().0 {
            let totals = lengths.get_mut(bucket.get() as usize).into_iter().flatten();
            totals.zip(added).for_each(|(total, it)| *total = total.saturating_add(it.get()));
        }
    }
}

/// How the calls of all subjects are treated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallRules {
    /// A call of at least this length is slow. With 0, no call is.
    pub threshold_ns: u64,
    /// Whether the samples outside the calls are dropped.
    pub is_filter: bool,
    /// Whether the innermost of nested calls count, instead of the outermost.
    pub is_innermost: bool,
}

/// Everything that a ledger knows about the followed calls.
#[derive(Clone, Debug, Default)]
pub struct Calls {
    pub rules: CallRules,
    pub subjects: Vec<Subject>,
    /// Each with its list of labels.
    slowest: Vec<(Call, Arc<[u8]>)>,
}

fn rank(calls: &mut Vec<(Call, Arc<[u8]>)>) {
    calls.sort_by_key(|(call, _)| (Reverse(call.length), call.start));
    calls.truncate(MAX_RANKED);
}

impl Calls {
    /// Finds or adds a subject. `None` if its index is beyond the limit.
    pub fn subject(&mut self, index: usize) -> Option<&mut Subject> {
        (index < MAX_SUBJECTS as usize).then(|| entry(&mut self.subjects, index))
    }

    /// The names of all subjects.
    pub fn names(&self) -> String {
        Vec::from_iter(self.subjects.iter().map(|subject| subject.name.as_str())).join(", ")
    }

    pub fn figures(&self) -> CallFigures {
        CallFigures::total(self.subjects.iter().map(|subject| &subject.figures))
    }

    pub fn slow(&self) -> u64 {
        sum(self.subjects.iter().map(|subject| subject.slow))
    }

    pub fn add(&mut self, call: Call, labels: &[u8]) {
        let Some(subject) = self.subject(call.subject as usize) else { return };
        subject.slow += 1;
        self.slowest.push((call, labels.into()));
        if self.slowest.len() == 2 * MAX_RANKED {
            rank(&mut self.slowest);
        }
    }

    /// The slowest calls, slowest first.
    pub fn ranked(&self) -> Vec<Call> {
        self.ranked_with_labels().into_iter().map(|(call, _)| call).collect()
    }

    pub fn ranked_with_labels(&self) -> Vec<(Call, Arc<[u8]>)> {
        let mut calls = self.slowest.clone();
        rank(&mut calls);
        calls
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_slowest_calls_are_kept_however_many_are_added() {
        let mut calls = Calls::default();
        let count = 5 * MAX_RANKED as u64;
        for length in (0..count).map(|turn| turn * 7 % count) {
            calls.add(
                Call {
                    pid: Pid(1),
                    tid: Tid(1),
                    start: 1,
                    length,
                    ending: Ending::Returned,
                    subject: 0,
                    began_earlier: false,
                },
                &[],
            );
        }
        let lengths = Vec::from_iter(calls.ranked().iter().map(|call| call.length));
        assert_eq!(lengths, Vec::from_iter((0..count).rev().take(MAX_RANKED)));
        assert!(calls.slow() == count && calls.slowest.len() < 2 * MAX_RANKED);
    }
}
