//! Makes profiles of the window, one at a time.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hyper::StatusCode;
use tokio::sync::oneshot;

use super::query::{Product, Query};
use super::reply::Reply;
use super::targets::OTHER;
use crate::format::Header;
use crate::host::clock::Clock;
use crate::host::{procfs, sys};
use crate::machine::Machine;
use crate::output::window::{Mark, Selection, Start, Stretch, Window};
use crate::pipeline::filter::Filters;
use crate::pipeline::{Config, Consumer, Pipeline, Undecided};
use crate::profile::collect::{Breakdown, Collector};
use crate::profile::frames::{Detail, Nameless};
use crate::text::{byte_size, printable, short_time};
use crate::views::export::html::{self, Gatherer};
use crate::views::export::{self, Chosen, Limits, OneEvent, Picture, Pprof};
use crate::views::ledger;
use crate::views::shortfall::Shortfall;

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// Making a profile may take so many times the window's size in memory, and at least `MIN_MEMORY`.
/// Real samples take far less, but a process can choose names and stacks that compress to nothing.
const MEMORY_FACTOR: usize = 6;
const MIN_MEMORY: usize = 96 << 20;
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// So much freed memory is kept for the next profile, until none has been asked for during a
/// `PAUSE`. Faulting it in again would be half the work of a small one.
const SPARE_MEMORY: usize = 6 << 20;
const PAUSE: Duration = Duration::from_secs(2);

/// By default Pyroscope rejects a profile of over 16,000 samples or 4 MiB, and its rate limiter
/// never lets more than 2 MiB through at once.
const COLLECTOR_LIMITS: Limits = Limits { samples: 16_000, bytes: 2_000_000 };
/// With `merge=no`.
const OUTER_LIMITS: Limits = Limits { samples: 250_000, bytes: 16_000_000 };

pub struct Order {
    pub query: Query,
    pub start: Start,
    pub end: Mark,
    pub client: oneshot::Sender<Reply>,
}

/// The shortest comes first, so that a collector does not wait behind someone's searches.
pub fn fill_orders(window: &Window, orders: &Receiver<Order>) {
    let (mut waiting, mut memory_at_rest) = (Vec::new(), anonymous_memory());
    let return_memory = || {
        sys::return_free_memory();
        anonymous_memory()
    };
    loop {
        waiting.extend(orders.try_iter());
        waiting.retain(|order: &Order| !order.client.is_closed());
        waiting.sort_by_key(|order| {
            std::cmp::Reverse(order.end.time.saturating_sub(order.start.time()))
        });
        let next = waiting.pop().or_else(|| orders.recv_timeout(PAUSE).ok()).or_else(|| {
            memory_at_rest = return_memory();
            orders.recv().ok()
        });
        let Some(order) = next else { return };
        let selection = order.query.service.as_deref().map(|key| match key {
            OTHER => window.contents().services.select_others(),
            key => window.contents().services.select(key),
        });
        let stretch = window.stretch(order.start, order.end, selection);
        let effort = Effort::new(MIN_MEMORY.max(MEMORY_FACTOR * window.size().bytes));
        let reply = match order.query.product {
            Product::Page => page(&order, &stretch, effort),
            Product::Running | Product::Waiting => pprof(&order, &stretch, effort),
        };
        let _ = order.client.send(reply.unwrap_or_else(Reply::unavailable));
        drop(stretch);
        if anonymous_memory() > memory_at_rest + SPARE_MEMORY {
            memory_at_rest = return_memory();
        }
    }
}

/// The time and memory that one profile has taken so far.
struct Effort {
    began: Instant,
    memory_at_start: usize,
    max_memory: usize,
    last_memory_check: Instant,
}

fn anonymous_memory() -> usize {
    procfs::own_resident_bytes().map_or(0, |(_, anonymous)| anonymous)
}

impl Effort {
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

struct Reading<C> {
    consumer: C,
    machine: Machine,
    header: Header,
    chosen: Chosen,
    /// What the caption does not say.
    remarks: Vec<String>,
}

fn read<C: Consumer>(
    order: &Order,
    stretch: &Stretch,
    mut effort: Effort,
    consumer: C,
) -> Result<Reading<C>> {
    let Query { event, filters, .. } = &order.query;
    let (filters, consumer) =
        (Filters::for_every_event(filters)?, OneEvent::new(event.as_deref(), consumer));
    let config = Config { filters, undecided: Undecided::Drop, ..Config::default() };
    let mut pipeline = Pipeline::new(Machine::of_excerpts(), config, consumer);
    let mut ledger = stretch.replay(&mut pipeline, || {
        ensure!(!order.client.is_closed(), "the client has left");
        effort.check()
    })?;
    // The wall clock may have been set since the start.
    let (mut header, clock) = (stretch.header().clone(), Clock::MONOTONIC);
    header.features.set_clock_reference(clock.0, Clock::REALTIME.now_ns(), clock.now_ns());
    let of_filters = pipeline.conclude_quietly(&header, &mut ledger)?;
    let (choice, consumer) = pipeline.consumer.finish(&header)?;
    let (chosen, times) = (choice.describe(&header, &ledger), stretch.times());
    let shortening = (times.start > order.start.time()).then(|| {
        format!("the window has only the last {} of this time", short_time(times.end - times.start))
    });
    let (caption, of_event) =
        (chosen.caption(), ledger::remarks(&chosen.event, &chosen.tally, true));
    let remarks = (stretch.selection().into_iter().map(explain_selection))
        .chain(shortening)
        .chain(of_event.into_iter().filter(|remark| !caption.contains(remark)))
        .chain(ledger::filter_changes(&ledger))
        .chain(ledger::warnings(&header, &ledger))
        .chain(of_filters);
    Ok(Reading { consumer, machine: pipeline.machine, remarks: remarks.collect(), header, chosen })
}

fn explain_selection(selection: &Selection) -> String {
    let subject = match selection {
        Selection::Service { key, is_listed: true } => format!("the service {key}"),
        Selection::Service { key, .. } => {
            format!("the service {key}, which /targets does not list,")
        }
        Selection::Others(_) => "what belongs to no service of /targets".into(),
    };
    format!(
        "only the samples of {subject} are here and count as kept; those that were lost, or that \
         the agent filtered, are counted for the whole host"
    )
}

fn pprof(order: &Order, stretch: &Stretch, effort: Effort) -> Result<Reply> {
    let detail =
        Detail { interpreted_addresses: true, nameless: Nameless::Grouped, ..Detail::default() };
    let collector =
        Collector::new(Breakdown { owner: true, stack: true, detail, ..Breakdown::default() });
    let Reading { consumer, machine, header, chosen, mut remarks } =
        read(order, stretch, effort, collector)?;
    let (profile, times) = (consumer.finish(machine), stretch.times());
    let shortfall = Shortfall::of_profile(&profile).text(&profile.machine.symbols);
    remarks.extend(shortfall.iter().flat_map(|text| text.lines()).map(String::from));
    let [start, end] =
        [times.start, times.end].map(|it| header.features.wall_clock(it).unwrap_or(0));
    let limits = if order.query.merges_rare_stacks { COLLECTOR_LIMITS } else { OUTER_LIMITS };
    let form =
        Pprof { inlines: false, span: start..end, comments: remarks, is_for_fleet: true, limits };
    let mut body = Vec::new();
    export::write_to(&mut body, true, |out| export::write_pprof(out, &profile, &chosen, &form))?;
    Ok(Reply::new("application/octet-stream", body))
}

fn page(order: &Order, stretch: &Stretch, effort: Effort) -> Result<Reply> {
    let gatherer = Gatherer::new(Detail { nameless: Nameless::Grouped, ..Detail::default() });
    let Reading { consumer, machine, header, chosen, remarks } =
        read(order, stretch, effort, gatherer)?;
    if chosen.tally.kept == 0 {
        let message =
            format!("there is no sample to draw\n{}\n{}", chosen.caption(), remarks.join("\n"));
        return Ok(Reply::refusal(StatusCode::NOT_FOUND, message));
    }
    let (gathered, mut body) = (consumer.finish(machine), Vec::new());
    let mut title = export::title(&header, &gathered.0);
    if let Some(service) = &order.query.service {
        title = format!("service {}: {title}", printable(service.as_bytes()));
    }
    let picture = Picture { title, is_reversed: false };
    html::write(&mut body, gathered, &header, &chosen, &picture)?;
    Ok(Reply::new("text/html; charset=utf-8", body))
}
