//! The userspace stage of the pipeline: unwinds stacks, settles the samples that the kernel could not, and teaches
//! the kernel what it learns on the way.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashSet;

use crate::bpf::Publisher;
use crate::filter::Filter;
use crate::format::attr::{Attr, SampleType};
use crate::format::ledger::Ledger;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::side_band::{Encoder, SideBand};
use crate::format::{Header, LiveStream, Visitor};
use crate::host::cgroups::Hierarchy;
use crate::output::{Sifter, Sink, Written};
use crate::profile::sieve::Sieve;
use crate::symbols::Sources;

/// What the stage needs, in a form that can be sent to its thread.
pub struct StagePlan {
    /// For each event, the clauses to test.
    pub filters: Vec<Option<Arc<Filter>>>,
    /// The events whose kernel programs look names up, each with its tables.
    pub publishers: Vec<(usize, Publisher)>,
    pub cpus: u32,
    /// See [`Sifter`].
    pub unwound_attrs: Vec<Option<Attr>>,
    pub lateness: Duration,
}

pub struct Stage {
    stream: LiveStream,
    worker: Worker,
    next: Box<dyn Sink>,
    /// When the previous drain began. The records before it are released by the current one.
    previous_drain: u64,
}

struct Worker {
    sifter: Sifter,
    /// Each with the index of its judge.
    publishers: Vec<(usize, Publisher)>,
    cpus: u32,
    /// The cgroups whose paths were checked.
    cgroups: HashSet<u64>,
}

impl Stage {
    pub fn new(plan: StagePlan, header: Header, next: Box<dyn Sink>) -> Self {
        let mut sieve = Sieve::new(Sources::default(), plan.filters);
        sieve.unwinds = plan.unwound_attrs.iter().any(Option::is_some);
        let publishers = plan
            .publishers
            .into_iter()
            .filter_map(|(event, publisher)| Some((sieve.judge_of(event)?, publisher)))
            .collect();
        let mut sifter = Sifter::new(sieve);
        (sifter.unwound_attrs, sifter.lateness) = (plan.unwound_attrs, plan.lateness);
        let worker = Worker { sifter, publishers, cpus: plan.cpus, cgroups: HashSet::default() };
        Self { stream: LiveStream::new(header), worker, next, previous_drain: 0 }
    }
}

impl Sink for Stage {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        self.worker.sifter.sieve.refresh_jit_symbols();
        self.stream.feed(records, &mut self.worker)?;
        self.worker.sifter.flush(self.stream.header(), &mut *self.next)
    }

    fn drained(&mut self, began: u64) -> Result<()> {
        let through = std::mem::replace(&mut self.previous_drain, began);
        let Sieve { machine, judges, .. } = &mut self.worker.sifter.sieve;
        for (judge, publisher) in &mut self.worker.publishers {
            publisher.publish(machine, &mut judges[*judge], through);
        }
        self.next.drained(began)
    }

    fn cut(&mut self) -> Result<()> {
        self.next.cut()
    }

    fn ledger(&self) -> &Ledger {
        self.next.ledger()
    }

    fn bytes(&self) -> u64 {
        self.next.bytes()
    }

    fn finish(self: Box<Self>) -> Result<Written> {
        let Self { stream, mut worker, next, .. } = *self;
        let header = stream.finish(&mut worker)?;
        worker.sifter.finish(&header, next)
    }
}

impl Worker {
    /// The kernel announces a cgroup only if a recorded task makes it, and by a path that is not
    /// ours inside a cgroup namespace. So each is looked up when it is first sampled.
    fn name_cgroup(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        let Some(id) =
            sample.details().map(|details| details.cgroup).filter(|&id| self.cgroups.insert(id))
        else {
            return Ok(());
        };
        let all = Hierarchy::find().map(|hierarchy| hierarchy.walk()).unwrap_or_default();
        let Some(path) = all
            .iter()
            .find(|found| found.0 == id)
            .map(|found| found.1.as_os_str().as_encoded_bytes())
        else {
            return Ok(());
        };
        if self.sifter.sieve.cgroups.get(&id).is_some_and(|known| known == path) {
            return Ok(());
        }
        let (mut out, event) = (bytes::BytesMut::new(), &header.events[0]);
        Encoder { out: &mut out, attr: &event.attr, trailer: event.trailer(sample.time) }
            .cgroup(id, path);
        Record::all(&out).try_for_each(|record| self.sifter.record(header, record))
    }
}

impl Visitor for Worker {
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        // The kernel merges only the samples that it is certain of.
        if sample.merged > 0 {
            self.sifter.out.extend_from_slice(sample.record.bytes());
            return Ok(());
        }
        if sample.attr.samples(SampleType::CGROUP) {
            self.name_cgroup(header, sample)?;
        }
        let own_judge = self.sifter.sieve.judge_of(sample.event);
        let Sieve { machine, judges, .. } = &mut self.sifter.sieve;
        for (judge, publisher) in
            self.publishers.iter_mut().filter(|(judge, _)| Some(*judge) == own_judge)
        {
            let comm = machine.view(sample.pid, sample.tid).comm;
            publisher
                .add_comm(machine.comm(comm), || judges[*judge].facts_of_comm(machine.comm(comm)));
            publisher.want(sample.pid);
        }
        self.sifter.sample(header, sample)
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.sifter.record(header, record)?;
        let changed = match SideBand::parse(record) {
            Some(SideBand::Mmap(map)) if map.is_executable() => Some(map.pid),
            Some(SideBand::Fork(task) | SideBand::Exit(task))
                if task.tid == task.pid.main_thread() =>
            {
                Some(task.pid)
            }
            _ => None,
        };
        let Sieve { machine, judges, .. } = &mut self.sifter.sieve;
        for (judge, publisher) in &mut self.publishers {
            changed.into_iter().for_each(|pid| publisher.withdraw(pid));
            if record.kind() == Kind::FINISHED_INIT {
                publisher.add_kernel(machine, &mut judges[*judge]);
                // The idle tasks have a name each in the kernel, and one name in recordings.
                let idle = judges[*judge].facts_of_comm(b"swapper");
                (0..self.cpus).for_each(|cpu| {
                    publisher.add_comm(format!("swapper/{cpu}").as_bytes(), || idle);
                });
            }
        }
        Ok(())
    }
}
