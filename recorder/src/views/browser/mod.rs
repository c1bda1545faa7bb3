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
use crate::profile::calls::Calls;
use crate::symbols::Symbols;

/// How long a signal or a live source waits for its turn.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub enum News {
    None,
    Samples,
    /// The functions so far are forgotten, and their ids mean others.
    StartedOver,
}

/// What the browser shows: a file, or the running machine.
pub trait Source {
    fn name(&self) -> String;
    fn header(&self) -> &Header;
    fn ledger(&self) -> &Ledger;
    fn calls(&self) -> &Calls;
    fn symbols(&self) -> &Symbols;
    fn filter(&self) -> &str;
    /// Starts over with another filter, or with none. A failure changes nothing.
    fn set_filter(&mut self, text: &str) -> Result<()>;

    /// Takes in new samples.
    fn update(&mut self) -> Result<News> {
        Ok(News::None)
    }

    /// Whether no more will come.
    fn has_ended(&self) -> bool {
        true
    }

    /// Forgets the samples so far, if there will be more.
    fn start_afresh(&mut self) {}
}

/// Each event that has a graph, with its index.
fn events(source: &dyn Source) -> impl Iterator<Item = (usize, Event, Tally)> {
    let (header, ledger) = (source.header(), source.ledger());
    ledger::sampled_events(header, ledger).filter_map(|(index, ..)| {
        let copies = header.events.shown_with(index);
        let (event, tally) =
            (copies[0] == index).then(|| ledger::merged(header, ledger, &copies))?;
        Some((index, event, tally))
    })
}

/// Runs until the user quits or a signal comes. The terminal is restored then, and on a panic.
pub fn browse(source: &mut dyn Source) -> Result<()> {
    let is_over = set_by_signals()?;
    let mut terminal = ratatui::try_init()
        .context("cannot take over the terminal; use `recorder report --stdio`")?;
    messages::hold(true);
    let outcome = interact(&mut terminal, source, &is_over);
    // A terminal that has hung up cannot be restored, and ratatui would panic over saying so.
    let _ = (terminal.show_cursor(), ratatui::try_restore());
    std::mem::forget(terminal);
    messages::hold(false);
    outcome
}

fn set_by_signals() -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&flag))?;
    }
    Ok(flag)
}

fn interact(
    terminal: &mut DefaultTerminal,
    source: &mut dyn Source,
    is_over: &AtomicBool,
) -> Result<()> {
    let (mut browser, colour, mut is_stale) =
        (Browser::new(source), messages::allows_colour(), true);
    let mut had_event = false;
    while !is_over.load(Ordering::Relaxed) {
        if let Some(message) = messages::take_pinned() {
            (browser.notice, is_stale) = (message, true);
        }
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| draw::draw(frame, &mut browser, source, colour))?;
        }
        // One read can bring several events, so after an event there is no waiting.
        let Some(has_input) =
            wait_for_input(if had_event { Duration::ZERO } else { POLL_INTERVAL })?
        else {
            break;
        };
        had_event = event::poll(if has_input { POLL_INTERVAL } else { Duration::ZERO })?;
        if had_event {
            is_stale = true;
            if let Input::Key(key) = event::read()?
                && !browser.press(key, source)
            {
                break;
            }
        }
        match source.update()? {
            News::None => continue,
            News::Samples => browser.rebuild(source),
            News::StartedOver => browser.reset(source),
        }
        is_stale = true;
    }
    Ok(())
}

/// Whether there is input, or `None` if the terminal has hung up: crossterm would read it forever.
fn wait_for_input(limit: Duration) -> Result<Option<bool>> {
    let mut terminal = [PollFd::from_borrowed_fd(rustix::stdio::stdin(), PollFlags::IN)];
    let limit = limit.try_into()?;
    let ready = rustix::io::retry_on_intr(|| poll(&mut terminal, Some(&limit)))?;
    Ok((!terminal[0].revents().contains(PollFlags::HUP)).then_some(ready > 0))
}
