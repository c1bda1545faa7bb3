//! The render thread: makes profiles of the window, one at a time.
//!
//! Each profile replays an interval of the window through a pipeline of its own. That pipeline's
//! machine opens no file, since the window has all the names.

use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hyper::StatusCode;
use tokio::sync::oneshot;

use super::query::TimeRange;
use super::query::{ProfileKind, Query};
use super::reply::Reply;
use super::targets::OTHER;
use super::times;
use crate::format::Header;
use crate::host::clock::Clock;
use crate::host::{procfs, sys};
use crate::machine::Machine;
use crate::output::window::{Interval, Mark, ServiceSelection, Start, Window};
use crate::pipeline::filter::Filters;
use crate::pipeline::{Config, Consumer, Pipeline, Undecided};
use crate::profile::collect::{Breakdown, Collector};
use crate::profile::frames::{Detail, Nameless};
use crate::profile::labels::LabelChoice;
use crate::source;
use crate::text::{byte_size, printable, short_time};
use crate::views::export::html::{self, HtmlCollector, PageOptions, Provenance};
use crate::views::export::{self, ChosenEvent, FlameGraphOptions, Limits, OneEvent, PprofOptions};
use crate::views::ledger;
use crate::views::unsymbolized::UnsymbolizedSamples;

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// Making a profile may use this many times the window's size in memory, or `MIN_MEMORY` if that is
/// more. Real samples need far less, but a hostile process can choose names and stacks that
/// compress extremely well.
const MEMORY_FACTOR: usize = 6;
const MIN_MEMORY: usize = 96 << 20;
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// This much freed memory is kept for the next profile, until no request has come for
/// `IDLE_TIMEOUT`. Faulting it in again would be half the work of a small profile.
const SPARE_MEMORY: usize = 6 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// By default Pyroscope rejects a profile of over 16,000 samples or 4 MiB, and its rate limiter
/// never lets more than 2 MiB through at once.
const COLLECTOR_LIMITS: Limits = Limits { samples: 16_000, bytes: 2_000_000 };
/// The limits that still apply with `merge=no`.
const HARD_LIMITS: Limits = Limits { samples: 250_000, bytes: 16_000_000 };

/// A profile to make, and the channel for its reply.
pub struct RenderJob {
    pub query: Query,
    pub start: Start,
    pub end: Mark,
    /// See [`Interval::cut_at`].
    pub cut: Option<u64>,
    pub client: oneshot::Sender<Reply>,
}

/// Runs jobs until the channel closes. The job with the shortest time range runs first, so that a
/// collector's scrape does not wait behind someone's long queries.
pub fn run_jobs(window: &Window, jobs: &Receiver<RenderJob>) {
    let mut waiting = Vec::new();
    let mut memory_at_rest = anonymous_memory();
    let return_memory = || {
        sys::return_free_memory();
        anonymous_memory()
    };
    loop {
        waiting.extend(jobs.try_iter());
        waiting.retain(|job: &RenderJob| !job.client.is_closed());
        waiting.sort_by_key(|job| std::cmp::Reverse(job.end.time.saturating_sub(job.start.time())));
        let next = waiting.pop().or_else(|| jobs.recv_timeout(IDLE_TIMEOUT).ok()).or_else(|| {
            memory_at_rest = return_memory();
            jobs.recv().ok()
        });
        let Some(job) = next else { return };
        let selection = job.query.service.as_deref().map(|key| match key {
            OTHER => window.contents().services.select_others(),
            key => window.contents().services.select(key),
        });
        let mut interval = window.interval(job.start, job.end, selection);
        if let Some(cut) = job.cut {
            interval.cut_at(cut);
        }
        if let Some(listing) = window.listing().filter(|_| job.query.has_heap) {
            interval.add_heap(listing, job.query.time_range == TimeRange::All);
        }
        let budget = RenderBudget::new(MIN_MEMORY.max(MEMORY_FACTOR * window.size().bytes));
        let reply = match job.query.profile_kind {
            ProfileKind::FlameGraph => flame_graph(&job, &interval, budget),
            _ => pprof(&job, &interval, budget),
        };
        let _ = job.client.send(reply.unwrap_or_else(Reply::unavailable));
        drop(interval);
        if anonymous_memory() > memory_at_rest + SPARE_MEMORY {
            memory_at_rest = return_memory();
        }
    }
}

/// Limits the time and memory that making one profile takes.
struct RenderBudget {
    began: Instant,
    memory_at_start: usize,
    max_memory: usize,
    last_memory_check: Instant,
}

fn anonymous_memory() -> usize {
    procfs::own_resident_bytes().map_or(0, |(_, anonymous)| anonymous)
}

impl RenderBudget {
    fn new(max_memory: usize) -> Self {
        let began = Instant::now();
        Self { began, memory_at_start: anonymous_memory(), max_memory, last_memory_check: began }
    }

    fn check(&mut self) -> Result<()> {
        ensure!(
            self.began.elapsed() < TIME_LIMIT,
            "the profile takes over {TIME_LIMIT:?} to make; ask for a shorter time, or a simpler filter"
        );
        if self.last_memory_check.elapsed() >= MEMORY_CHECK_INTERVAL {
            self.last_memory_check = Instant::now();
            ensure!(
                anonymous_memory() <= self.memory_at_start + self.max_memory,
                "the profile takes over {} to make; ask for a shorter time",
                byte_size(self.max_memory as u64)
            );
        }
        Ok(())
    }
}

/// The result of replaying an interval through a pipeline.
struct Replayed<C> {
    consumer: C,
    machine: Machine,
    header: Header,
    chosen: ChosenEvent,
    /// Remarks and warnings that are not already in the caption of `chosen`.
    remarks: Vec<String>,
}

fn replay<C: Consumer>(
    job: &RenderJob,
    interval: &Interval,
    mut budget: RenderBudget,
    consumer: C,
) -> Result<Replayed<C>> {
    let Query { event, filters, .. } = &job.query;
    let filters = Filters::for_every_event(filters)?;
    let mut consumer = OneEvent::new(event.as_deref(), consumer);
    if job.query.profile_kind != ProfileKind::FlameGraph {
        consumer = consumer.with_both_of_memory();
    }
    let config = Config { filters, undecided: Undecided::Drop, ..Config::default() };
    let mut pipeline = Pipeline::new(Machine::of_excerpts(), config, consumer);
    let mut ledger = interval.replay(&mut pipeline, || {
        ensure!(!job.client.is_closed(), "the client has left");
        budget.check()
    })?;
    // The wall clock may have been changed since recording began, so take a new reference.
    let mut header = interval.header().clone();
    let clock = Clock::MONOTONIC;
    header.features.set_clock_reference(clock.0, Clock::REALTIME.now_ns(), clock.now_ns());
    let of_filters = pipeline.conclude_quietly(&header, &mut ledger)?;
    let (choice, consumer) = pipeline.consumer.finish(&header)?;
    let chosen = choice.describe(&header, &ledger);
    let times = interval.times();
    let shortening = (times.start > job.start.time() || times.is_empty()).then(|| {
        if times.is_empty() {
            return "the window no longer reaches back to this time; ask for a later one".into();
        }
        format!("the window has only the last {} of this time", short_time(times.end - times.start))
    });
    let caption = chosen.caption();
    let of_event = ledger::remarks(&chosen.event, &chosen.tally, true);
    // A profile that has no counts of its own is judged by those of the whole run.
    let of_run = match chosen.tally.count {
        None => source::unsampled_warnings(&header, &interval.whole_ledger),
        Some(_) => Vec::new(),
    };
    let remarks = (interval.selection().into_iter().map(explain_selection))
        .chain(shortening)
        .chain(of_event.into_iter().filter(|remark| !caption.contains(remark)))
        .chain(ledger::filter_changes(&ledger))
        .chain(ledger::warnings(&header, &ledger))
        .chain(of_run.into_iter().map(|warning| format!("since sampling started, {warning}")))
        .chain(of_filters);
    Ok(Replayed { consumer, machine: pipeline.machine, remarks: remarks.collect(), header, chosen })
}

fn explain_selection(selection: &ServiceSelection) -> String {
    let subject = match selection {
        ServiceSelection::Service { key, is_listed: true } => format!("the service {key}"),
        ServiceSelection::Service { key, .. } => {
            format!("the service {key}, which /targets does not list,")
        }
        ServiceSelection::Others(_) => "what belongs to no service of /targets".into(),
    };
    format!(
        "only the samples of {subject} are here and count as kept; those that were lost, or that \
         the agent filtered, are counted for the whole host"
    )
}

fn pprof(job: &RenderJob, interval: &Interval, budget: RenderBudget) -> Result<Reply> {
    let detail = Detail {
        interpreted_addresses: true,
        nameless: Nameless::Grouped,
        marks_undecided: true,
        ..Detail::default()
    };
    let collector = Collector::new(Breakdown {
        blocks: true,
        owner: true,
        stack: true,
        detail,
        ..Breakdown::default()
    })
    .with_labels(job.query.labels.clone())
    .with_trim(job.query.trim.clone());
    let Replayed { consumer, machine, header, chosen, mut remarks } =
        replay(job, interval, budget, collector)?;
    let profile = consumer.finish(machine);
    remarks.extend(profile.warnings());
    let times = interval.times();
    let unsymbolized = UnsymbolizedSamples::of_profile(&profile).text(&profile.machine.symbols);
    remarks.extend(unsymbolized.iter().flat_map(|text| text.lines()).map(String::from));
    let [start, end] =
        [times.start, times.end].map(|it| header.features.wall_clock(it).unwrap_or(0));
    let limits = if job.query.merges_rare_stacks { COLLECTOR_LIMITS } else { HARD_LIMITS };
    let form = PprofOptions {
        inlines: false,
        span: start..end,
        comments: remarks,
        is_for_fleet: true,
        limits,
    };
    let mut body = Vec::new();
    export::write_to(&mut body, true, |out| export::write_pprof(out, &profile, &chosen, &form))?;
    Ok(Reply::new("application/octet-stream", body))
}

fn flame_graph(job: &RenderJob, interval: &Interval, budget: RenderBudget) -> Result<Reply> {
    let Query { trim, labels, shows_labels, .. } = &job.query;
    let detail = Detail { nameless: Nameless::Grouped, ..Detail::default() };
    let offered = if *shows_labels { LabelChoice::All } else { LabelChoice::None };
    let collector = HtmlCollector::new(detail, trim.clone(), labels.clone(), offered);
    let Replayed { consumer, machine, header, chosen, mut remarks } =
        replay(job, interval, budget, collector)?;
    if chosen.tally.kept == 0 {
        let message =
            format!("there is no sample to draw\n{}\n{}", chosen.caption(), remarks.join("\n"));
        return Ok(Reply::error(StatusCode::NOT_FOUND, message));
    }
    let gathered = consumer.finish(machine);
    let mut body = Vec::new();
    let Range { start, end } = interval.times();
    let mut title = export::title(&header, &gathered.0, (start, end - start));
    if let Some(service) = &job.query.service {
        title = format!("service {}: {title}", printable(service.as_bytes()));
    }
    remarks.extend(gathered.0.warnings());
    let page = PageOptions {
        picture: FlameGraphOptions { title, is_reversed: false },
        provenance: Provenance::Window {
            pinned: job.cut.map(|cut| [job.start.time(), cut].map(times::date_of)),
        },
        warnings: remarks,
    };
    html::write(&mut body, gathered, &header, &chosen, &page)?;
    Ok(Reply::new("text/html; charset=utf-8", body))
}
