//! The loop of a recording. It sleeps until a ring, a signal, a timer or a command calls.

use std::future::pending;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::control::{Acks, Control, Due};
use super::readiness::{
    Demands, MissWakeups, PolledRings, Readiness, Signals, SlowCallSnapshots, Ticker, until,
};
use super::session::Session;
use super::workload::{Ending, Workload};
use super::writer::Writer;
use crate::host::cpus::CpuSnapshot;
use crate::output::Written;
use crate::perf::rings::Rings;
use crate::plan::options::Options;
use crate::text::{byte_size, shortened};
use crate::{filter, messages};

/// The longest that a record stays in its ring, or a drop goes unwritten.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
/// Unwinding needs a process's binaries, which in a container are in reach only while it lives.
/// The ends of calls have a small ring that wakes nobody.
const UNWINDING_INTERVAL: Duration = Duration::from_millis(25);
const LINEUP_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_micros(500);
/// Ctrl-C reaches the command too. It gets this long to act before it is told again.
const INTERRUPT_GRACE: Duration = Duration::from_millis(200);
/// A command that ignores INT or HUP gets TERM after this, and a stalled writer can be given up.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    CommandEnded,
    /// The time is up, the targets are gone, the file is full or a command said so.
    Done,
    Signalled(Signal),
    CpusChanged,
}

pub struct Recording<'a> {
    options: &'a Options,
    session: &'a mut Session,
    writer: &'a Writer,
    workload: Option<&'a Workload>,
    control: Option<&'a mut Control>,
    pub acks: Acks,
    /// If it is to stop once the CPUs are others.
    pub cpu_snapshot: Option<CpuSnapshot>,
    /// If it was changed.
    pub latest_filter: Option<Vec<String>>,
    /// The parts or snapshots that the writer was asked for.
    rotations: u64,
    /// Whether one more is waiting for the writer to catch up.
    wants_rotation: bool,
}

impl<'a> Recording<'a> {
    pub fn new(
        options: &'a Options,
        session: &'a mut Session,
        writer: &'a Writer,
        workload: Option<&'a Workload>,
        control: Option<&'a mut Control>,
    ) -> Self {
        let acks = Acks::default();
        Self {
            options,
            session,
            writer,
            workload,
            control,
            acks,
            cpu_snapshot: None,
            latest_filter: None,
            rotations: 0,
            wants_rotation: false,
        }
    }

    /// Records until something ends the recording.
    pub async fn run(&mut self, signals: &mut Signals) -> Result<Stop> {
        let stop = self.wait_and_drain(signals).await?;
        if self.wants_rotation {
            self.session.rotate()?;
        }
        Ok(stop)
    }

    /// Drains whenever a ring reaches its watermark.
    async fn wait_and_drain(&mut self, signals: &mut Signals) -> Result<Stop> {
        let (Options { schedule, sampling, retention, calls, .. }, filters) =
            (self.options, self.session.filters.iter().flatten());
        let Rings { samples, side_band, .. } = &self.session.rings;
        let rings = Readiness::new(samples.iter().map(|it| it.ring.owner.as_fd()))?;
        let mut side_band = PolledRings::new(
            side_band.iter().map(|it| it.ring.owner.as_fd()),
            self.session.wakes_on_mmap(),
        )?;
        let logs =
            Readiness::new(filters.clone().flat_map(|filter| &filter.reasons).map(AsFd::as_fd))?;
        let mut miss_wakeups =
            MissWakeups::new(Readiness::new(filters.map(|filter| filter.miss_wakeups.as_fd()))?);
        let command = Readiness::new(self.workload.map(|workload| workload.exit.as_fd()))?;
        let control = Readiness::new(self.control.as_ref().map(|control| control.fd()))?;
        let start = Instant::now();
        let mut toggles = (schedule.toggles.iter().map(|&at| start + at))
            .zip([true, false].into_iter().cycle())
            .peekable();
        let end = schedule
            .duration
            .map(|duration| toggles.peek().map_or(start, |first| first.0) + duration);
        let is_urgent = self.session.unwinds && retention.window.is_none()
            || calls.as_ref().is_some_and(|it| it.threshold.is_some());
        let mut flush =
            Ticker::new(Some(if is_urgent { UNWINDING_INTERVAL } else { FLUSH_INTERVAL }));
        let mut roll_call = Ticker::new(self.cpu_snapshot.as_ref().map(|_| LINEUP_INTERVAL));
        let mut demands = Demands::new(self.writer.window.clone());
        let (mut harvest, mut switch) = (
            Ticker::new(sampling.aggregate),
            Ticker::new(retention.switch.and_then(|switch| switch.interval)),
        );
        // A ring that reached its watermark before it was watched will not say so again.
        let mut retry = Some(start);
        let mut snapshots =
            SlowCallSnapshots::new(calls.as_ref().and_then(|calls| calls.snapshot_gap));
        while !self.writer.has_stopped() && self.heed_sizes()? {
            let (mut follow_up, mut is_for_samples) = (false, false);
            tokio::select! {
                biased;
                signal = signals.next() => match signal {
                    _ if signals.finishes(signal) => return Ok(Stop::Signalled(signal)),
                    Signal::HUP => self.read_filter_file()?,
                    _ => self.ask_for_rotation()?,
                },
                () = command.any() => {
                    // Ctrl-C can end the command before the runtime has passed our own signal on.
                    tokio::task::yield_now().await;
                    return Ok(signals.pending().map_or(Stop::CommandEnded, Stop::Signalled));
                }
                () = until(end) => break,
                () = control.any() => if !self.obey()? { break },
                () = until(toggles.peek().map(|toggle| toggle.0)) => {
                    if let Some((_, enabled)) = toggles.next() {
                        self.session.set_sampling(enabled)?;
                    }
                }
                () = until(self.session.next_repeat().map(Instant::from_std)) => {
                    self.session.repeat_switches();
                }
                () = flush.tick() => {
                    if self.workload.is_none() && self.session.targets_ended() {
                        break;
                    }
                    self.session.follow_targets();
                    self.session.settle()?;
                    self.show_status();
                }
                () = switch.tick() => self.ask_for_rotation()?,
                () = demands.next() => demands.meet(|| self.ask_for_rotation())?,
                () = roll_call.tick() => if CpuSnapshot::present().is_ok_and(|it| Some(it) != self.cpu_snapshot) {
                    return Ok(Stop::CpusChanged);
                },
                () = snapshots.next() => self.ask_for_rotation()?,
                // While the writer is far behind, the histograms keep what they have.
                () = harvest.tick() => if !self.session.queue.is_congested() {
                    self.session.harvest()?;
                },
                () = miss_wakeups.next() => {
                    self.session.consume_miss_wakeups();
                    // The pipeline acts on a round once it has seen the next.
                    follow_up = true;
                }
                () = rings.any() => is_for_samples = true,
                () = side_band.next() => {}
                () = until(retry) => {}
                () = logs.any() => self.session.print_reasons(),
            }
            self.rotate_if_due()?;
            if let Some(control) = &mut self.control {
                self.acks.pay(control, Due::Rotations(self.writer.rotations()));
            }
            let has_more =
                if is_for_samples { self.session.gather() } else { self.session.drain() }?;
            if self.session.take_trigger() {
                snapshots.note_slow_call();
            }
            retry = (has_more || follow_up || self.wants_rotation || self.acks.are_owed())
                .then(|| Instant::now() + RETRY_DELAY);
        }
        Ok(Stop::Done)
    }

    /// A command shares the terminal, and the line would garble its output.
    fn show_status(&self) {
        if self.workload.is_none() && log::log_enabled!(log::Level::Info) {
            let ([kept, filtered, lost], size) =
                (self.writer.totals(), byte_size(self.writer.bytes_written()));
            messages::status(&format!(
                "recording: {kept} kept, {filtered} filtered, {lost} lost, {size}"
            ));
        }
    }

    /// Starts a new part if this one is large enough. Returns whether there is room to go on.
    fn heed_sizes(&mut self) -> Result<bool> {
        let retention = &self.options.retention;
        if retention.max_bytes.is_some_and(|limit| self.writer.bytes_written() >= limit) {
            info!("stopping: --max-size is reached");
            return Ok(false);
        }
        let limit = retention.switch.and_then(|switch| switch.bytes);
        if !self.is_rotating() && limit.is_some_and(|limit| self.writer.bytes_in_part() >= limit) {
            self.ask_for_rotation()?;
        }
        Ok(true)
    }

    fn is_rotating(&self) -> bool {
        self.writer.rotations() < self.rotations
    }

    fn ask_for_rotation(&mut self) -> Result<()> {
        self.wants_rotation = self.options.retention.rotates();
        if !self.wants_rotation {
            warn!("there is no snapshot to take without --overwrite or --switch-output");
        }
        self.rotate_if_due()
    }

    /// A rotation empties the rings whatever the queue holds, so it waits while that is full.
    fn rotate_if_due(&mut self) -> Result<()> {
        if self.wants_rotation && !self.is_rotating() && !self.session.queue.is_congested() {
            (self.wants_rotation, self.rotations) = (false, self.rotations + 1);
            self.session.rotate()?;
        }
        Ok(())
    }

    fn read_filter_file(&mut self) -> Result<()> {
        let path = self.options.filter_file.as_deref();
        let path = path.context("SIGHUP has no file to read; start with --filter-file");
        self.change_filter(path.and_then(filter::read_file))
    }

    fn change_filter(&mut self, texts: Result<Vec<String>>) -> Result<()> {
        let checked = texts.and_then(|texts| {
            ensure!(
                self.options.filters_may_change(),
                "--aggregate merges samples of many moments, which must all have had one filter"
            );
            Ok((self.session.check_filter(&texts)?, texts))
        });
        self.writer
            .window
            .iter()
            .for_each(|it| it.contents().has_refused_filter = checked.is_err());
        match checked {
            Ok((filter, texts)) => {
                self.session.change_filter(filter)?;
                match &texts[..] {
                    [] => info!("there is no filter now"),
                    _ => info!("the filter is now {}", shortened(&texts.join(", "), 200)),
                }
                self.latest_filter = Some(texts);
            }
            Err(error) => warn!("the filter stays as it is: {error:#}"),
        }
        Ok(())
    }

    /// Carries out the commands that have come. Returns whether to go on recording.
    fn obey(&mut self) -> Result<bool> {
        for line in self.control.as_mut().map(|control| control.commands()).unwrap_or_default() {
            match line
                .split_once([' ', '\t'])
                .map_or((&line[..], None), |(verb, rest)| (verb, Some(rest)))
            {
                (verb @ ("enable" | "disable"), None) => {
                    self.session.set_sampling(verb == "enable")?;
                    info!("events {verb}d");
                }
                (verb @ ("enable" | "disable"), Some(name)) => {
                    self.session.set_event(name.trim(), verb == "enable")?;
                }
                ("snapshot", None) => self.ask_for_rotation()?,
                ("evlist", _) => {
                    self.session.event_names().for_each(|name| messages::say(&format!("{name}\n")));
                }
                ("filter", text) => {
                    self.change_filter(Ok(Vec::from_iter(text.map(String::from))))?;
                }
                ("ping", None) => {}
                ("stop", None) => {
                    self.acks.owe(Due::Finished);
                    return Ok(false);
                }
                _ => warn!(
                    "unknown control command `{}`; use enable, disable, filter, snapshot, stop, ping or evlist",
                    shortened(&line, 100)
                ),
            }
            self.acks.owe(Due::Rotations(self.rotations + u64::from(self.wants_rotation)));
        }
        Ok(true)
    }
}

/// Waits for the file to be finished. If that stalls, as on a pipe that nobody reads, a further
/// signal gives up on it.
pub async fn finish_writing(writer: &mut Writer, signals: &mut Signals) -> Result<Written> {
    let give_up = async {
        sleep(PATIENCE).await;
        signals.pending();
        info!("still writing; interrupt again to give up");
        signals.next_to_finish().await;
    };
    tokio::select! {
        written = writer.outcome() => written,
        () = give_up => bail!("gave up on writing; what was written so far stays readable"),
    }
}

/// Ends the command if it still runs. Returns how the recorder itself should end.
pub async fn end_workload(
    workload: &Workload,
    stop: Stop,
    signals: &mut Signals,
) -> Result<Ending> {
    let exit = Readiness::new([workload.exit.as_fd()])?;
    let first = if let Stop::Signalled(signal) = stop { signal } else { Signal::TERM };
    let nudge = async {
        if first == Signal::INT {
            sleep(INTERRUPT_GRACE).await;
        }
        workload.signal(first);
        sleep(PATIENCE).await;
        info!("waiting for the command to end; interrupt again to kill it");
        workload.signal(Signal::TERM);
        pending::<()>().await;
    };
    if stop != Stop::CommandEnded {
        tokio::select! {
            () = exit.any() => {}
            () = nudge => {}
            _ = signals.next_to_finish() => workload.signal(Signal::KILL),
        }
    }
    Ok(match (workload.wait(), stop) {
        (Ending::Killed(_), Stop::Signalled(signal)) => Ending::Killed(signal.as_raw()),
        (Ending::Killed(libc::SIGTERM), Stop::Done) => Ending::Exited(0),
        (Ending::Killed(signal), _) => Ending::Exited(128 + signal as u8),
        (exited, _) => exited,
    })
}
