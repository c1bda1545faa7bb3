//! Sums the samples of each group in each *slot*. A slot is a cell of the heat map or, after the last
//! cell, a slow call. A call has sums of its own, since its cells also have the calls around it.

use std::io::{self, Write};

use foldhash::HashMap;

use super::Numbers;
use super::grid::Grid;
use super::history::{History, TimedSample};
use crate::format::Tid;
use crate::format::calls::Call;
use crate::pipeline::heap::Lifetime;
use crate::profile::collect::Profile;
use crate::profile::histogram::Weight;

/// Consecutive samples of one slot. A slot can have several runs, since some waits come late.
#[derive(Default)]
struct Run {
    slot: u64,
    sums: HashMap<u32, Weight>,
}

/// One thread's slow calls, in the order of their starts.
#[derive(Default)]
struct ThreadCalls {
    /// Each one's index in [`Sums::calls`], and the latest end up to it.
    calls: Vec<(usize, u64)>,
    run: Run,
}

pub struct Sums<'a, W> {
    pub out: &'a mut Numbers<W>,
    pub profile: &'a Profile,
    pub history: &'a History,
    pub group_of_source: &'a [u32],
    pub grid: &'a Grid,
    pub calls: &'a [(usize, Call)],
    /// The period of a sample, unless another is written.
    pub usual_period: u64,
    /// How many sums have been written.
    pub count: u64,
}

impl<W: Write> Sums<'_, W> {
    fn group(&self, sample: &TimedSample) -> u32 {
        self.group_of_source[sample.source as usize]
    }

    fn is_long(&self, sample: &TimedSample) -> bool {
        sample.is_interval && self.grid.cell(sample.start()) != self.grid.cell(sample.time)
    }

    /// Writes the waits that span several cells, and then the runs.
    pub fn write(&mut self) -> io::Result<()> {
        let History { samples, blocks, .. } = self.history;
        self.out.put([samples.iter().filter(|it| self.is_long(it)).count() as u64])?;
        for wait in samples.iter() {
            if self.is_long(&wait) {
                let (start, group) = (wait.start(), self.group(&wait).into());
                self.out.put([
                    start - self.grid.start,
                    wait.time - start,
                    wait.weight.samples,
                    group,
                ])?;
            }
        }
        let mut threads = self.calls_by_thread();
        let mut run = Run::default();
        for sample in samples.iter() {
            if !self.is_long(&sample) {
                self.add(&mut run, self.grid.cell(sample.time), &sample, sample.weight)?;
            }
            self.add_to_calls(&mut threads, &sample, |call| within(call, &sample))?;
        }
        let last_allocation = super::blocks::last_allocation(blocks).unwrap_or(0);
        for (sample, Lifetime { end, is_in_use, .. }) in blocks.iter().filter(|it| !it.1.is_earlier)
        {
            self.add_to_calls(&mut threads, sample, |call| {
                let outlives = end.is_none_or(|end| end > call.end());
                within(call, sample)
                    .filter(|_| outlives || *is_in_use && call.end() > last_allocation)
            })?;
        }
        self.flush(&mut run)?;
        threads.values_mut().try_for_each(|thread| self.flush(&mut thread.run))
    }

    fn calls_by_thread(&self) -> HashMap<Tid, ThreadCalls> {
        let mut order = Vec::from_iter(self.calls.iter().map(|it| it.1).enumerate());
        order.sort_unstable_by_key(|(_, call)| call.start);
        let mut threads = HashMap::<_, ThreadCalls>::default();
        for (index, call) in order {
            let calls = &mut threads.entry(call.tid).or_default().calls;
            calls.push((index, calls.last().map_or(0, |last| last.1).max(call.end())));
        }
        threads
    }

    fn add_to_calls(
        &mut self,
        threads: &mut HashMap<Tid, ThreadCalls>,
        sample: &TimedSample,
        weight_in: impl Fn(&Call) -> Option<Weight>,
    ) -> io::Result<()> {
        if threads.is_empty() {
            return Ok(());
        }
        let bucket = self.profile.bucket(self.history.sources.get(sample.source).bucket);
        let Some(ThreadCalls { calls, run }) = threads.get_mut(&bucket.context.tid) else {
            return Ok(());
        };
        let begun = calls.partition_point(|&(index, _)| self.calls[index].1.start <= sample.time);
        for &(index, _) in calls[..begun].iter().rev().take_while(|it| it.1 >= sample.start()) {
            if let Some(weight) = weight_in(&self.calls[index].1) {
                self.add(run, self.grid.cells + index as u64, sample, weight)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn add(
        &mut self,
        run: &mut Run,
        slot: u64,
        sample: &TimedSample,
        weight: Weight,
    ) -> io::Result<()> {
        if slot != run.slot {
            self.flush(run)?;
            run.slot = slot;
        }
        *run.sums.entry(self.group(sample)).or_default() += weight;
        Ok(())
    }

    /// Each sum is the step from the group before it, with a flag for each figure that follows.
    fn flush(&mut self, run: &mut Run) -> io::Result<()> {
        if run.sums.is_empty() {
            return Ok(());
        }
        let mut sums = Vec::from_iter(run.sums.drain());
        sums.sort_unstable_by_key(|sum| sum.0);
        self.count += sums.len() as u64;
        self.out.put([run.slot, sums.len() as u64])?;
        let mut previous = 0;
        for (group, Weight { samples, period }) in sums {
            let samples_figure = Some(samples).filter(|&it| it != 1);
            let period_figure =
                Some(period).filter(|&it| it != samples.saturating_mul(self.usual_period));
            let flags =
                u64::from(samples_figure.is_some()) | u64::from(period_figure.is_some()) << 1;
            let step = u64::from(group - previous) << 2 | flags;
            self.out.put([step].into_iter().chain(samples_figure).chain(period_figure))?;
            previous = group;
        }
        Ok(())
    }
}

/// What `--call` selects of a sample of the call's thread.
fn within(call: &Call, sample: &TimedSample) -> Option<Weight> {
    if !sample.is_interval {
        return (call.start..=call.end()).contains(&sample.time).then_some(sample.weight);
    }
    let period = sample.time.min(call.end()).saturating_sub(sample.start().max(call.start));
    // Of a wait's parts, the first one that is in the call counts as its sample.
    let samples = sample.weight.samples.max((sample.start() <= call.start).into());
    (period > 0).then_some(Weight { samples, period })
}
