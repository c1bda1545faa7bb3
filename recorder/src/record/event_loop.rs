//! The main loop of a recording. It sleeps until a ring, a signal, a timer or a control command
//! wakes it, handles that, and drains the rings.
//!
//! Also here are the two waits that follow the loop: for the writer, and for the recorded command.

use std::future::pending;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use log::{info, warn};
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::control::{Acks, Control, Milestone};
use super::readiness::{KernelWakeups, MarkRequests, Readiness, Signals, Wakeup};
use super::session::Session;
use super::timers::{Timer, Timers};
use super::workload::{ProcessExit, Workload};
use super::writer::Writer;
use crate::host::cpus::CpuSnapshot;
use crate::output::Written;
use crate::plan::options::Options;
use crate::text::{byte_size, shortened};
use crate::{filter, messages};

/// How soon to drain again when a drain has left work to do.
const RETRY_DELAY: Duration = Duration::from_micros(500);
/// Ctrl-C reaches the command too. It gets this long to react before we send it SIGINT ourselves.
const INTERRUPT_GRACE: Duration = Duration::from_millis(200);
/// How long to wait before sending SIGTERM to a command that ignores SIGINT or SIGHUP, and before
/// offering to give up on a stalled writer.
const ESCALATION_DELAY: Duration = Duration::from_secs(2);

/// Why the loop ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    CommandEnded,
    /// The time is up, the target has exited, `--max-size` is reached, `--control` said `stop`, or
    /// the writer or a source has failed.
    Done,
    Signalled(Signal),
    CpusChanged,
}

/// What wakes the loop, besides the end of the command.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    Signal(Signal),
    Timer(Timer),
    /// Commands have arrived through `--control`.
    Control,
    /// A reader of `serve`'s window has asked for a mark.
    MarkRequest,
    Kernel(Wakeup),
}

pub struct Recording<'a> {
    options: &'a Options,
    session: &'a mut Session,
    writer: &'a Writer,
    workload: Option<&'a Workload>,
    control: Option<&'a mut Control>,
    pub acks: Acks,
    /// The CPUs at the start. If this is set, the loop stops when the set of CPUs changes.
    pub cpu_snapshot: Option<CpuSnapshot>,
    /// The texts of the current filter, if it was changed during the recording.
    pub latest_filter: Option<Vec<String>>,
    /// How many parts or snapshots the writer has been asked for.
    rotations: u64,
    /// Whether a further rotation is pending until the writer catches up.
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
        Self {
            options,
            session,
            writer,
            workload,
            control,
            acks: Acks::default(),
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

    /// Waits for each event in turn, handles it, and then drains the rings.
    async fn wait_and_drain(&mut self, signals: &mut Signals) -> Result<Stop> {
        let mut kernel = KernelWakeups::new(self.session)?;
        let command = Readiness::new(self.workload.map(|workload| workload.exit.as_fd()))?;
        let control = Readiness::new(self.control.as_ref().map(|control| control.fd()))?;
        let mut mark_requests = MarkRequests::new(self.writer.window.clone());
        let interval = self.session.policy.drain_interval;
        let checks_cpus = self.cpu_snapshot.is_some();
        let mut timers = Timers::new(self.options, interval, checks_cpus, Instant::now());
        self.session.move_events()?;
        while !self.writer.has_stopped()
            && self.session.check_sources().is_ok()
            && self.check_size_limits()?
        {
            timers.set(Timer::RepeatSwitches, self.session.next_repeat().map(Instant::from_std));
            // Any of these can be ready all the time, so none of them has priority.
            let others = async {
                tokio::select! {
                    timer = timers.next() => Event::Timer(timer),
                    () = control.any() => Event::Control,
                    () = mark_requests.next() => Event::MarkRequest,
                    wakeup = kernel.next() => Event::Kernel(wakeup),
                }
            };
            let event = tokio::select! {
                biased;
                signal = signals.next() => Event::Signal(signal),
                () = command.any() => {
                    // Ctrl-C can end the command before tokio has delivered our own SIGINT.
                    tokio::task::yield_now().await;
                    return Ok(signals.pending().map_or(Stop::CommandEnded, Stop::Signalled));
                }
                event = others => event,
            };
            let stop = match event {
                Event::Signal(signal) => self.on_signal(signal, signals)?,
                Event::Timer(timer) => self.on_timer(timer)?,
                Event::Control => self.run_commands()?,
                Event::MarkRequest => {
                    mark_requests.serve(|| self.ask_for_rotation()).map(|()| None)?
                }
                Event::Kernel(_) => None,
            };
            if let Some(stop) = stop {
                return Ok(stop);
            }
            let has_more = self.drain(event)?;
            timers.set(Timer::DrainAgain, has_more.then(|| Instant::now() + RETRY_DELAY));
            if self.session.take_trigger() {
                timers.trigger_snapshot(Instant::now());
            }
        }
        Ok(Stop::Done)
    }

    fn on_signal(&mut self, signal: Signal, signals: &Signals) -> Result<Option<Stop>> {
        if signals.finishes(signal) {
            return Ok(Some(Stop::Signalled(signal)));
        }
        if signal == Signal::HUP {
            self.read_filter_file()?;
        } else {
            self.ask_for_rotation()?;
        }
        Ok(None)
    }

    fn on_timer(&mut self, timer: Timer) -> Result<Option<Stop>> {
        match timer {
            Timer::End => return Ok(Some(Stop::Done)),
            Timer::Toggle(is_on) => self.session.set_sampling(is_on)?,
            Timer::RepeatSwitches => self.session.repeat_switches(),
            Timer::Upkeep => {
                if self.workload.is_none() && self.session.targets_ended() {
                    return Ok(Some(Stop::Done));
                }
                self.session.follow_targets();
                self.session.update_ledger()?;
                self.session.move_events()?;
                self.show_status();
            }
            Timer::Rotate => self.ask_for_rotation()?,
            Timer::CheckCpus => {
                if CpuSnapshot::present().is_ok_and(|now| Some(now) != self.cpu_snapshot) {
                    return Ok(Some(Stop::CpusChanged));
                }
            }
            // While the writer is far behind, the counts stay in the kernel's histograms.
            Timer::FlushHistograms if self.session.queue.is_congested() => {}
            Timer::FlushHistograms => self.session.flush_histograms()?,
            Timer::DrainAgain => {}
        }
        Ok(None)
    }

    /// Drains the rings after `event`. Returns whether another drain should follow shortly.
    fn drain(&mut self, event: Event) -> Result<bool> {
        match event {
            Event::Kernel(Wakeup::Miss) => self.session.consume_miss_wakeups(),
            Event::Kernel(Wakeup::Log) => self.session.print_drop_reasons(),
            _ => {}
        }
        self.rotate_if_due()?;
        if let Some(control) = &mut self.control {
            self.acks.send_up_to(control, Milestone::Rotations(self.writer.rotations()));
        }
        let has_more = match event {
            Event::Kernel(Wakeup::Samples) => self.session.gather()?,
            _ => self.session.drain()?,
        };
        // A miss needs a second drain: the pipeline updates the kernel's tables from a round's
        // records only once it has seen the next round.
        Ok(has_more
            || event == Event::Kernel(Wakeup::Miss)
            || self.wants_rotation
            || self.acks.has_pending())
    }

    /// Updates the status line, unless a command shares the terminal: the line would garble its
    /// output.
    fn show_status(&self) {
        if self.workload.is_none() && log::log_enabled!(log::Level::Info) {
            let [kept, filtered, lost] = self.writer.totals();
            let size = byte_size(self.writer.bytes_written());
            messages::status(&format!(
                "recording: {kept} kept, {filtered} filtered, {lost} lost, {size}"
            ));
        }
    }

    /// Starts a new part if the current one is large enough. Returns false once `--max-size` is
    /// reached.
    fn check_size_limits(&mut self) -> Result<bool> {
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
        self.wants_rotation = self.options.rotates();
        if !self.wants_rotation {
            warn!("there is no snapshot to take without --overwrite or --switch-output");
        }
        self.rotate_if_due()
    }

    /// Starts a pending rotation. A rotation empties the rings however full the queue is, so it is
    /// postponed while the queue is congested or the previous rotation is unfinished.
    fn rotate_if_due(&mut self) -> Result<()> {
        if self.wants_rotation && !self.is_rotating() && !self.session.queue.is_congested() {
            self.wants_rotation = false;
            self.rotations += 1;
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
        if let Some(window) = &self.writer.window {
            window.contents().has_refused_filter = checked.is_err();
        }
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

    /// Runs the `--control` commands that have arrived.
    fn run_commands(&mut self) -> Result<Option<Stop>> {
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
                    self.acks.defer_until(Milestone::Finished);
                    return Ok(Some(Stop::Done));
                }
                _ => warn!(
                    "unknown control command `{}`; use enable, disable, filter, snapshot, stop, ping or evlist",
                    shortened(&line, 100)
                ),
            }
            self.acks
                .defer_until(Milestone::Rotations(self.rotations + u64::from(self.wants_rotation)));
        }
        Ok(None)
    }
}

/// Waits for the writer to finish the file. If it stalls, for example on a pipe that nobody reads,
/// a further signal abandons the wait.
pub async fn finish_writing(writer: &mut Writer, signals: &mut Signals) -> Result<Written> {
    let give_up = async {
        sleep(ESCALATION_DELAY).await;
        // Discard a signal that arrived before this message.
        signals.pending();
        info!("still finishing the recording; interrupt to give up");
        signals.next_to_finish().await;
    };
    tokio::select! {
        written = writer.outcome() => written,
        () = give_up => bail!("gave up on writing; what was written so far stays readable"),
    }
}

/// Ends the command if it is still running. Returns how the recorder itself should exit.
pub async fn end_workload(
    workload: &Workload,
    stop: Stop,
    signals: &mut Signals,
) -> Result<ProcessExit> {
    let exit = Readiness::new([workload.exit.as_fd()])?;
    let first = if let Stop::Signalled(signal) = stop { signal } else { Signal::TERM };
    let ask_to_exit = async {
        if first == Signal::INT {
            sleep(INTERRUPT_GRACE).await;
        }
        workload.signal(first);
        sleep(ESCALATION_DELAY).await;
        info!("waiting for the command to end; interrupt to kill it");
        workload.signal(Signal::TERM);
        pending::<()>().await;
    };
    if stop != Stop::CommandEnded {
        tokio::select! {
            () = exit.any() => {}
            () = ask_to_exit => {}
            _ = signals.next_to_finish() => workload.signal(Signal::KILL),
        }
    }
    Ok(match (workload.wait(), stop) {
        (ProcessExit::Killed(_), Stop::Signalled(signal)) => ProcessExit::Killed(signal.as_raw()),
        (ProcessExit::Killed(libc::SIGTERM), Stop::Done) => ProcessExit::Exited(0),
        (ProcessExit::Killed(signal), _) => ProcessExit::Exited(128 + signal as u8),
        (exited, _) => exited,
    })
}
