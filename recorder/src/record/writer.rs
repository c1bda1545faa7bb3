//! The writer thread, which takes records from the queue, through the pipeline, to the output.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::BytesMut;
use tokio::sync::oneshot;

use super::processor::{Processor, ProcessorConfig};
use super::session::Session;
use super::start::Sink;
use crate::format::interpreted::Volume;
use crate::format::note::{Counter, Note};
use crate::format::record::{HEADER_BYTES, Kind};
use crate::format::stack_copy::StackCopies;
use crate::host::sys;
use crate::machine::{Excerpt, Machine};
use crate::output::ListingPlace;
use crate::output::window::{Feed, Window};
use crate::output::{
    Destination, EmbedLevel, Flight, Forwarder, Output, OutputFile, Parts, Prefilter, Serializer,
    Series, Symbolizer, Written,
};
use crate::pipeline::Pipeline;
use crate::pipeline::heap::HeapStage;
use crate::plan::Processing;
use crate::plan::options::{Options, Overwrite, Sampling};
use crate::queue::{EventCount, EventCounts, Job, Jobs};
use crate::symbols::JitSearch;

/// How many bytes are prefiltered and written at a time, so that they stay in the CPU's cache.
const PIECE_BYTES: usize = 320 << 10;
const SYMBOLIZER_UPKEEP_INTERVAL: Duration = Duration::from_millis(200);
/// Each session that feeds a window gets its own range of this many volumes of interpreted
/// functions. That is far more than the samples in a window can refer to.
const VOLUMES_PER_FEED: u64 = 256;

/// The writer's progress, shared with the event loop.
#[derive(Default)]
struct Progress {
    bytes: AtomicU64,
    bytes_at_last_rotation: AtomicU64,
    rotations: AtomicU64,
    /// See `Ledger::totals`.
    totals: [AtomicU64; 3],
}

/// The path that records take to the output.
enum Route {
    /// With nothing to symbolize, unwind, filter or track, the rings' bytes go straight to the
    /// output.
    Direct(Box<dyn Output>),
    /// Records go through the pipeline. With a [`Prefilter`], only symbols need adding: the bytes
    /// still go straight to the output, and the pipeline sees just the side-band and the samples
    /// that may have a new address.
    Processed(Box<Processor<Forwarder>>, Option<Box<Prefilter>>),
}

impl Route {
    fn take(&mut self, records: &mut [u8], stacks: StackCopies) -> Result<()> {
        let (processor, prefilter) = match self {
            Self::Direct(_) if records.is_empty() => return Ok(()),
            Self::Direct(output) => return output.write(records),
            Self::Processed(processor, prefilter) => (processor, prefilter),
        };
        processor.prescan(records);
        let Some(prefilter) = prefilter else { return processor.feed(records, stacks) };
        let mut rest = &*records;
        let mut passed = BytesMut::new();
        while let len @ 1.. =
            prefilter.pass(&processor.header().events, rest, PIECE_BYTES, &mut passed)
        {
            processor.feed(&passed, StackCopies::default())?;
            // The symbols must be written before a reader would reach the samples that need them.
            processor.release(prefilter.due)?;
            let forwarder = &mut processor.parts().1.consumer;
            forwarder.flush()?;
            // An empty round matters only to the pipeline, and is not written.
            if len > HEADER_BYTES || !rest.starts_with(&Kind::FINISHED_ROUND.0.to_le_bytes()) {
                forwarder.output.write(&rest[..len])?;
            }
            rest = &rest[len..];
            passed.clear();
        }
        Ok(())
    }

    /// Flushes what the pipeline has produced, including its ledger changes, and returns the
    /// output.
    fn flushed(&mut self) -> Result<&mut dyn Output> {
        match self {
            Self::Direct(output) => Ok(&mut **output),
            Self::Processed(processor, _) => {
                let (header, pipeline) = processor.parts();
                let now = pipeline.now();
                for (index, changes) in pipeline.take_changes() {
                    changes.put(
                        index,
                        &header.events[index],
                        now,
                        &mut pipeline.consumer.serializer.out,
                    );
                }
                if let HeapStage::Follow(follower) = &mut pipeline.heap {
                    follower.put_figures(&mut pipeline.consumer.serializer.out);
                }
                pipeline.consumer.flush()?;
                Ok(&mut *pipeline.consumer.output)
            }
        }
    }

    /// Writes the records up to `time`, and the events' counter values at that time. `u64::MAX`
    /// means the end of the recording.
    fn write_up_to(&mut self, time: u64, counts: &EventCounts) -> Result<()> {
        if let Self::Processed(processor, _) = self {
            let search = if time == u64::MAX { JitSearch::LastChance } else { JitSearch::AllFiles };
            processor.parts().1.follow_jit_maps(search);
            processor.release_for_good(time)?;
            // A large JIT map is read only where samples and the symbolizer have asked for it. So
            // let the symbolizer ask, and then read the maps again.
            symbolizer_upkeep(processor, false);
            processor.parts().1.follow_jit_maps(search);
            if time == u64::MAX {
                let (header, pipeline) = processor.parts();
                pipeline.end_samples(header);
            }
            list_heap(processor)?;
            symbolizer_upkeep(processor, true);
            processor.parts().1.consumer.serializer.put_merged();
        }
        let output = self.flushed()?;
        let mut notes = BytesMut::new();
        for EventCount { event, attr, bounds } in counts {
            // The counter passed through every value between its bounds. Pick the one nearest to
            // what the samples add up to: if they match, that was its value when exactly these
            // samples had been taken.
            let tally = output.ledger().tally(*event);
            let count = tally.accounted_count(attr).min(*bounds.end()).max(*bounds.start());
            let amount = count.saturating_sub(tally.count.unwrap_or(0));
            Note::Add { event: *event, counter: Counter::COUNT, amount }.put(&mut notes);
        }
        output.write(&notes)
    }

    fn finish(mut self, counts: Option<EventCounts>) -> Result<Written> {
        self.write_up_to(u64::MAX, counts.as_ref().unwrap_or(&Vec::new()))?;
        if counts.is_some() {
            let mut end = BytesMut::new();
            Note::End.put(&mut end);
            self.flushed()?.write(&end)?;
        }
        match self {
            Self::Direct(output) => output.finish(),
            Self::Processed(processor, _) => {
                let (forwarder, mut rest) = processor.into_pipeline().split_off_consumer();
                let written = forwarder.output.finish()?;
                rest.warn();
                Ok(written)
            }
        }
    }

    fn next_jobs(&mut self, jobs: &Jobs) -> Vec<Job> {
        match self {
            Self::Processed(processor, _) => processor.take_jobs(jobs),
            Self::Direct(_) => jobs.take(0),
        }
    }

    fn work(mut self, jobs: &Jobs, progress: &Progress) -> Result<Written> {
        let mut last_upkeep = Instant::now();
        let mut taken = Vec::new().into_iter();
        while let Some(job) = taken.next().or_else(|| {
            taken = self.next_jobs(jobs).into_iter();
            taken.next()
        }) {
            let is_rotation = matches!(job, Job::Rotate { .. });
            match (job, &mut self) {
                (Job::Records(mut records, stacks), route) => {
                    let stack_bytes = stacks.bytes;
                    route.take(&mut records, stacks)?;
                    jobs.return_buffer(records, stack_bytes);
                }
                (Job::Drained(_) | Job::Refilter(_), Self::Direct(_))
                | (Job::CallReports(_), _) => {}
                (Job::Refilter(update), Self::Processed(processor, _)) => {
                    processor.schedule_filter_update(update);
                }
                (Job::Drained(began), Self::Processed(processor, _)) => {
                    processor.drained(began)?;
                    if last_upkeep.elapsed() >= SYMBOLIZER_UPKEEP_INTERVAL {
                        last_upkeep = Instant::now();
                        symbolizer_upkeep(processor, false);
                    }
                }
                (Job::Rotate { began, time, counts }, route) => {
                    route.write_up_to(time, &counts)?;
                    if let Self::Processed(processor, _) = route {
                        let (_, pipeline) = processor.parts();
                        pipeline.consumer.output.rotate(&pipeline.machine, began)?;
                    }
                }
                (Job::Finish(counts), _) => return self.finish(counts),
            }
            progress.update(self.flushed()?, is_rotation);
        }
        Err(anyhow!("the recording was abandoned"))
    }
}

fn list_heap(processor: &mut Processor<Forwarder>) -> Result<()> {
    let (header, Pipeline { heap: HeapStage::Follow(follower), machine, consumer, .. }) =
        processor.parts()
    else {
        return Ok(());
    };
    match consumer.output.listing_place() {
        ListingPlace::AtEnd => follower.list(true, header, machine, consumer),
        ListingPlace::Apart => {
            let mut serializer = consumer.serializer.for_excerpt(header.events[0].attr);
            follower.list(false, header, machine, &mut serializer)?;
            consumer.output.write_listing(&serializer.into_batch(machine))
        }
        ListingPlace::Nowhere => Ok(()),
    }
}

/// See [`Symbolizer::upkeep`].
fn symbolizer_upkeep(processor: &mut Processor<Forwarder>, is_last: bool) {
    let pipeline = processor.parts().1;
    if let Some(symbolizer) = &mut pipeline.consumer.serializer.symbolizer {
        symbolizer.upkeep(&pipeline.machine.symbols, is_last);
    }
}

impl Progress {
    fn update(&self, output: &dyn Output, has_rotated: bool) {
        self.bytes.store(output.bytes(), Ordering::Relaxed);
        for (shown, total) in self.totals.iter().zip(output.ledger().totals()) {
            shown.store(total, Ordering::Relaxed);
        }
        if has_rotated {
            self.bytes_at_last_rotation.store(output.bytes(), Ordering::Relaxed);
            self.rotations.fetch_add(1, Ordering::Release);
        }
    }
}

/// Where the writer's thread puts the records.
pub enum Store {
    File(Destination),
    Window(Window),
}

impl Sink for Store {
    type Open = Writer;

    fn open(
        self,
        options: &Options,
        session: &Session,
        config: ProcessorConfig,
        jobs: Jobs,
    ) -> Result<Writer> {
        Writer::start(options, session, config, jobs, self)
    }

    fn catch_up(_: &mut Writer, session: &mut Session) -> Result<()> {
        session.queue.wait_until_processed();
        // The set-up code is not needed again, so drop it from resident memory.
        sys::release_own_code();
        Ok(())
    }
}

/// Builds the output on the writer thread. An output may contain a [`Machine`], which is not
/// `Send`.
type MakeOutput = Box<dyn FnOnce() -> Box<dyn Output> + Send>;

fn open_output(options: &Options, session: &Session, store: Store) -> Result<MakeOutput> {
    let header = session.header.clone();
    let opening = session.opening_notes();
    let destination = match store {
        Store::File(destination) => destination,
        Store::Window(window) => {
            let feed = Feed::new(window, header, opening)?;
            return Ok(Box::new(|| Box::new(feed)));
        }
    };
    let Options { output: ref path, retention, compression, .. } = *options;
    ensure!(
        !retention.has_several_files() || matches!(destination, Destination::File(_)),
        "--switch-output and --overwrite make several files; give -o a file name"
    );
    let series =
        Series::new(path.clone(), header.clone(), opening, compression, retention.max_files);
    let first = OutputFile::new(path.clone(), destination, header, compression)?;
    let ring_bytes = session.rings.sample_bytes();
    let clock = options.sampling.clock;
    Ok(Box::new(move || match retention.overwrite {
        Some(size) => {
            let bytes = if let Overwrite::Bytes(bytes) = size { bytes } else { ring_bytes };
            Box::new(Flight::new(first, series, bytes, Machine::live(clock)))
        }
        None if retention.switch.is_some() => Box::new(Parts::new(first, series)),
        None => Box::new(first),
    }))
}

/// The event loop's handle to the writer thread.
pub struct Writer {
    /// Set if the output is `serve`'s window.
    pub window: Option<Window>,
    progress: Arc<Progress>,
    outcome: oneshot::Receiver<Result<Written>>,
}

impl Writer {
    fn start(
        options: &Options,
        session: &Session,
        config: ProcessorConfig,
        jobs: Jobs,
        store: Store,
    ) -> Result<Self> {
        let window = if let Store::Window(window) = &store { Some(window.clone()) } else { None };
        let earlier_feeds = window.as_ref().map_or(0, |window| window.contents().feeds);
        let first_attr = window.is_some().then_some(session.header.events[0].attr);
        let make_output = open_output(options, session, store)?;
        let processing = session.policy.processing;
        let unwound_attrs = session.plan.unwound_attrs(&options.sampling);
        let Sampling { aggregate, names, .. } = options.sampling;
        let make_route = move || {
            let output = make_output();
            let mut serializer = match processing {
                Processing::None => return Route::Direct(output),
                Processing::NamesOnly => Serializer::for_names_only(),
                Processing::Full => Serializer::new(
                    unwound_attrs,
                    aggregate,
                    names.then(|| Symbolizer::new(EmbedLevel::Names)),
                ),
            };
            serializer.excerpt = first_attr.map(Excerpt::new);
            let first_volume = (earlier_feeds * VOLUMES_PER_FEED) as Volume;
            let config = ProcessorConfig { first_volume, ..config };
            let processor = Processor::new(config, Forwarder { serializer, output });
            Route::Processed(
                Box::new(processor),
                (processing == Processing::NamesOnly).then(Box::default),
            )
        };
        let progress = Arc::<Progress>::default();
        let (report, outcome) = oneshot::channel();
        let shared = Arc::clone(&progress);
        let run = move || drop(report.send(make_route().work(&jobs, &shared)));
        (std::thread::Builder::new().name("recorder-write".into()).spawn(run))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Self { window, progress, outcome })
    }

    /// Whether the thread has ended, which during a recording means that it failed.
    /// [`Self::outcome`] returns the error.
    pub fn has_stopped(&self) -> bool {
        !self.outcome.is_empty()
    }

    /// How many parts or snapshots are complete.
    pub fn rotations(&self) -> u64 {
        self.progress.rotations.load(Ordering::Acquire)
    }

    /// The samples kept, filtered and lost so far.
    pub fn totals(&self) -> [u64; 3] {
        self.progress.totals.each_ref().map(|total| total.load(Ordering::Relaxed))
    }

    pub fn bytes_written(&self) -> u64 {
        self.progress.bytes.load(Ordering::Relaxed)
    }

    /// The size of the current part, without the records that it starts with.
    pub fn bytes_in_part(&self) -> u64 {
        let before = self.progress.bytes_at_last_rotation.load(Ordering::Relaxed);
        self.bytes_written().saturating_sub(before)
    }

    /// Waits until the thread has finished or failed.
    pub async fn outcome(&mut self) -> Result<Written> {
        (&mut self.outcome).await.map_err(|_| anyhow!("the writing thread panicked"))?
    }
}

#[cfg(test)]
mod tests;
