//! Messages on standard error, at the verbosity that `-q` and `-v` choose.

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::text::printable;

const ERASE_LINE: &str = "\r\x1b[K";
const MAX_HELD_BYTES: usize = 4096;

/// What the terminal shows.
enum Screen {
    Plain,
    /// Its last line is a status line.
    Status,
    /// The browser has it, and these messages wait.
    Taken(String),
}

fn screen() -> MutexGuard<'static, Screen> {
    static SCREEN: Mutex<Screen> = Mutex::new(Screen::Plain);
    SCREEN.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("recorder") || metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let label = if record.level() == Level::Warn { "warning: " } else { "" };
            say(&format!("recorder: {label}{}\n", record.args()));
        }
    }

    fn flush(&self) {}
}

/// Writes to standard error in one piece, with names from elsewhere made harmless. A terminal that
/// has hung up must not stop a recording, so failure is ignored.
pub fn say(message: &str) {
    let lines: Vec<_> = message.split('\n').map(|line| printable(line.as_bytes())).collect();
    let message = lines.join("\n");
    match &mut *screen() {
        Screen::Taken(held) if held.len() < MAX_HELD_BYTES => held.push_str(&message),
        Screen::Taken(_) => {}
        state => {
            let erase = if matches!(std::mem::replace(state, Screen::Plain), Screen::Status) {
                ERASE_LINE
            } else {
                ""
            };
            let _ = std::io::stderr().write_all(format!("{erase}{message}").as_bytes());
        }
    }
}

pub fn warn_of_each(warnings: impl IntoIterator<Item = String>) {
    for warning in warnings {
        log::warn!("{warning}");
    }
}

/// Shows a line that the next one, or any message, replaces. Only in a terminal's foreground.
pub fn status(line: &str) {
    let (mut stderr, mut screen) = (std::io::stderr(), screen());
    let is_in_foreground = rustix::termios::tcgetpgrp(&stderr) == Ok(rustix::process::getpgrp());
    if is_in_foreground && std::env::var_os("TERM").is_some_and(|name| name != "dumb") {
        let _ = stderr.write_all(format!("{ERASE_LINE}{line}").as_bytes());
        *screen = Screen::Status;
    }
}

/// While messages are held they are kept for [`take_pinned`]. Any that are left are then printed.
pub fn hold(held: bool) {
    let left = take_pinned().unwrap_or_default();
    *screen() = if held { Screen::Taken(String::new()) } else { Screen::Plain };
    say(&left);
}

pub fn take_pinned() -> Option<String> {
    let Screen::Taken(held) = &mut *screen() else { return None };
    Some(std::mem::take(held)).filter(|held| !held.is_empty())
}

pub fn allows_colour() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

pub fn init() {
    let _ = log::set_logger(&Stderr);
    set_verbosity(false, 0);
}

/// Warnings are about missing or doubtful data, so `quiet` leaves them on.
pub fn set_verbosity(quiet: bool, verbose: u8) {
    log::set_max_level(match verbose {
        _ if quiet => LevelFilter::Warn,
        0 => LevelFilter::Info,
        1 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    });
}
