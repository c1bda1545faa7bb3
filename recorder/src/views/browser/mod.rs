//! The terminal browser that `top` and `report` share.

mod draw;
mod page;
mod plain;
mod state;
mod tree;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event as Input};
use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

pub use plain::print_regularly;
use state::Browser;

use super::ledger;
use crate::format::Header;
use crate::format::events::Event;
use crate::format::ledger::{Ledger, Tally};
use crate::messages;
use crate::profile::calls::CallGraphs;
use crate::symbols::Symbols;

/// How long to wait for a key before checking for signals and new samples. `top`'s rings must hold
/// the samples of this time.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long to wait for the rest of an input that has begun.
const INPUT_TIMEOUT: Duration = Duration::from_millis(200);

/// What changed in a call to [`ProfileSource::update`].
pub enum SourceUpdate {
    None,
    Samples,
    /// The source discarded all of its functions, so earlier function ids are invalid.
    StartedOver,
}

/// The profile that the browser shows: a file for `report`, or live samples for `top`.
pub trait ProfileSource {
    fn name(&self) -> String;
    fn header(&self) -> &Header;
    fn ledger(&self) -> &Ledger;
    fn call_graphs(&self) -> &CallGraphs;
    fn symbols(&self) -> &Symbols;
    fn filter(&self) -> &str;
    /// Starts over with a new filter, or with none if `text` is empty. A failure changes nothing.
    fn set_filter(&mut self, text: &str) -> Result<()>;

    /// Reads any new samples.
    fn update(&mut self) -> Result<SourceUpdate> {
        Ok(SourceUpdate::None)
    }

    /// Whether no more samples will come.
    fn has_ended(&self) -> bool {
        true
    }

    /// Discards the samples so far. Only a live source does so.
    fn clear_samples(&mut self) {}
}

/// Each event that takes samples, with its index and tally. Events that are shown as one are
/// merged.
fn events(source: &dyn ProfileSource) -> impl Iterator<Item = (usize, Event, Tally)> {
    let header = source.header();
    let ledger = source.ledger();
    ledger::sampled_events(header, ledger).filter_map(|(index, ..)| {
        let copies = header.events.shown_with(index);
        if copies[0] != index {
            return None;
        }
        let (event, tally) = ledger::merged(header, ledger, &copies);
        Some((index, event, tally))
    })
}

/// Runs until the user quits or a signal comes. The terminal is restored then, and on a panic.
pub fn browse(source: &mut dyn ProfileSource) -> Result<()> {
    let should_quit = termination_flag()?;
    let mut terminal = ratatui::try_init()
        .context("cannot take over the terminal; use `recorder report --stdio`")?;
    messages::hold(true);
    let outcome = interact(&mut terminal, source, &should_quit);
    // A terminal that has hung up cannot be restored. ratatui's `Drop` would panic as it prints
    // that error, so ignore the errors here and do not drop the terminal.
    let _ = terminal.show_cursor();
    let _ = ratatui::try_restore();
    std::mem::forget(terminal);
    messages::hold(false);
    outcome
}

/// Returns a flag that is set when a termination signal arrives.
fn termination_flag() -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

fn interact(
    terminal: &mut DefaultTerminal,
    source: &mut dyn ProfileSource,
    should_quit: &AtomicBool,
) -> Result<()> {
    let mut browser = Browser::new(source);
    let colour = messages::allows_colour();
    let mut needs_redraw = true;
    let mut had_input = false;
    while !should_quit.load(Ordering::Relaxed) {
        if let Some(message) = messages::take_held() {
            browser.notice = message;
            needs_redraw = true;
        }
        if needs_redraw {
            needs_redraw = false;
            terminal.draw(|frame| draw::draw(frame, &mut browser, source, colour))?;
        }
        // One read can buffer several inputs, so do not wait right after one.
        let limit = match wait_for_stdin(if had_input { Duration::ZERO } else { POLL_INTERVAL })? {
            Stdin::Ready => INPUT_TIMEOUT,
            Stdin::TimedOut => Duration::ZERO,
            Stdin::HungUp => break,
        };
        had_input = event::poll(limit)?;
        if had_input {
            needs_redraw = true;
            let goes_on = match event::read()? {
                Input::Key(key) => browser.press(key, source),
                _ => true,
            };
            if !goes_on {
                break;
            }
        }
        match source.update()? {
            SourceUpdate::None => continue,
            SourceUpdate::Samples => browser.rebuild(source),
            SourceUpdate::StartedOver => browser.reset(source),
        }
        needs_redraw = true;
    }
    Ok(())
}

enum Stdin {
    Ready,
    TimedOut,
    /// crossterm would keep reading such a terminal forever.
    HungUp,
}

fn wait_for_stdin(limit: Duration) -> Result<Stdin> {
    let mut terminal = [PollFd::from_borrowed_fd(rustix::stdio::stdin(), PollFlags::IN)];
    let limit = limit.try_into()?;
    let ready = rustix::io::retry_on_intr(|| poll(&mut terminal, Some(&limit)))?;
    Ok(if terminal[0].revents().contains(PollFlags::HUP) {
        Stdin::HungUp
    } else if ready > 0 {
        Stdin::Ready
    } else {
        Stdin::TimedOut
    })
}
