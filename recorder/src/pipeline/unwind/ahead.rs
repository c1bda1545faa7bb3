//! Unwinds queued samples on several threads when the pipeline is behind.
//!
//! A [`Machine`] belongs to one thread, so the other threads get only the present mappings and the
//! unwind rules that are cached. A sample that needs more is unwound later, when it reaches the
//! pipeline. A result is used only if the process's mappings are still the same then.

use foldhash::HashMap;

use super::native::{architecture_of, innermost_frame};
use crate::format::Header;
use crate::format::attr::UserStack;
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::stack_copy::{SampleKey, StackCopies, StackCopy, Unwound};
use crate::machine::{Machine, Mapping, Version};
use crate::symbols::unwind::{Architecture, Memory, Unwinder};
use crate::symbols::{DsoId, Place};

/// Fewer samples than this are not worth starting a thread for.
const SAMPLES_PER_THREAD: usize = 128;

/// One sample to unwind.
struct Task<'a> {
    record: Record<'a>,
    event: usize,
    mappings: &'a [Mapping],
    version: Version,
    /// The sample's stack copy, which also receives the result. A sample with a stack dump gets an
    /// empty copy for that.
    copy: &'a mut StackCopy,
}

impl Task<'_> {
    fn run(
        &mut self,
        header: &Header,
        architecture: &'static Architecture,
        unwinder: &Unwinder,
    ) -> Option<()> {
        let sample = Sample::parse(self.record, &header.events[self.event].attr, self.event)?;
        let details = sample.details()?;
        let frame = innermost_frame(architecture, &details)?;
        let memory = match sample.attr.user_stack() {
            UserStack::Copied => Memory::of_copy(self.copy),
            _ => Memory::of_dump(frame.stack_pointer(), details.user_stack, false),
        };
        let nowhere = Place { dso: DsoId::UNKNOWN, offset: 0 };
        let locate = |address| {
            Mapping::among(self.mappings, address).map_or(nowhere, |it| it.place(address))
        };
        let addresses = unwinder.unwind_by_known_rules(frame, &memory, sample.time, locate)?;
        self.copy.unwound = Some(Unwound { version: self.version, addresses });
        Some(())
    }
}

fn add_tasks<'a>(
    tasks: &mut Vec<Task<'a>>,
    header: &Header,
    machine: &'a Machine,
    records: &'a [u8],
    stack_copies: &'a mut StackCopies,
    is_wanted: impl Fn(&Sample) -> bool,
) {
    let mut samples = Vec::new();
    for record in Record::all(records).filter(|record| record.kind() == Kind::SAMPLE) {
        let parse = |event: usize| Sample::parse(record, &header.events[event].attr, event);
        let Some(Sample { time, pid, tid, event, attr, .. }) =
            header.events.of_sample(record).and_then(parse).filter(&is_wanted)
        else {
            continue;
        };
        let owner = SampleKey { time, pid, tid, event };
        match attr.user_stack() {
            UserStack::Dumped => stack_copies.copies.push((owner, StackCopy::default())),
            UserStack::Copied => {}
            _ => continue,
        }
        samples.push((owner, pid, record));
    }
    // With a coarse clock, several samples can have the same `SampleKey`. Those are skipped, since
    // their copies cannot be told apart.
    let mut copies = HashMap::default();
    for (owner, copy) in &mut stack_copies.copies {
        copies.entry(*owner).and_modify(|first| *first = None).or_insert(Some(copy));
    }
    for (owner, pid, record) in samples {
        let space = &machine.process(pid).space;
        let mappings = space.mappings();
        let version = space.version();
        let copy =
            copies.get_mut(&owner).and_then(Option::take).filter(|it| it.interpreted.is_none());
        if let Some(copy) = copy {
            tasks.push(Task { record, event: owner.event, mappings, version, copy });
        }
    }
}

/// Stores each unwound stack in [`StackCopy::unwound`] of its sample's copy.
pub fn unwind<'a>(
    header: &Header,
    machine: &'a Machine,
    unwinder: &Unwinder,
    batches: impl Iterator<Item = (&'a [u8], &'a mut StackCopies)>,
    is_wanted: impl Fn(&Sample) -> bool,
    threads: usize,
) {
    let Some(architecture) = architecture_of(header) else { return };
    let mut tasks = Vec::new();
    for (records, stack_copies) in batches {
        add_tasks(&mut tasks, header, machine, records, stack_copies, &is_wanted);
    }
    let share = tasks.len().div_ceil(threads).max(SAMPLES_PER_THREAD);
    let run = |tasks: &mut [Task]| {
        for task in tasks {
            task.run(header, architecture, unwinder);
        }
    };
    std::thread::scope(|scope| {
        let mut shares = tasks.chunks_mut(share);
        let own = shares.next().unwrap_or_default();
        for share in shares {
            // If the thread cannot start, the pipeline unwinds its samples later.
            let _ = std::thread::Builder::new()
                .name("recorder-unwind".into())
                .spawn_scoped(scope, || run(share));
        }
        run(own);
    });
}
