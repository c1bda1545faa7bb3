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
    /// The last line is a status line, which the next message erases.
    Status,
    /// The browser is using the terminal. These messages are held back meanwhile.
    Browser(String),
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

/// Writes to standard error in a single write, with control characters escaped, since a message can
/// contain untrusted names. A terminal that has hung up must not stop a recording, so failure is
/// ignored.
pub fn say(message: &str) {
    let lines: Vec<_> = message.split('\n').map(|line| printable(line.as_bytes())).collect();
    let message = lines.join("\n");
    match &mut *screen() {
        Screen::Browser(held) if held.len() < MAX_HELD_BYTES => held.push_str(&message),
        Screen::Browser(_) => {}
        state => {
            let erase = if matches!(state, Screen::Status) { ERASE_LINE } else { "" };
            *state = Screen::Plain;
            let _ = std::io::stderr().write_all(format!("{erase}{message}").as_bytes());
        }
    }
}

pub fn warn_of_each(warnings: impl IntoIterator<Item = String>) {
    for warning in warnings {
        log::warn!("{warning}");
    }
}

/// Shows a status line, which the next status line or message replaces. Does nothing unless
/// recorder is in the foreground of a terminal.
pub fn status(line: &str) {
    let mut stderr = std::io::stderr();
    let mut screen = screen();
    let is_in_foreground = rustix::termios::tcgetpgrp(&stderr) == Ok(rustix::process::getpgrp());
    if is_in_foreground && std::env::var_os("TERM").is_some_and(|name| name != "dumb") {
        let _ = stderr.write_all(format!("{ERASE_LINE}{line}").as_bytes());
        *screen = Screen::Status;
    }
}

/// Starts or stops holding messages back for [`take_held`]. When it stops, any messages that were
/// not taken are printed.
pub fn hold(held: bool) {
    let left = take_held().unwrap_or_default();
    *screen() = if held { Screen::Browser(String::new()) } else { Screen::Plain };
    say(&left);
}

/// Takes the messages that were held back, if there are any.
pub fn take_held() -> Option<String> {
    let Screen::Browser(held) = &mut *screen() else { return None };
    Some(std::mem::take(held)).filter(|held| !held.is_empty())
}

/// Runs `work` with no messages, for a second pass over what the first has already remarked on.
pub fn muted<T>(work: impl FnOnce() -> T) -> T {
    let level = log::max_level();
    log::set_max_level(LevelFilter::Off);
    let result = work();
    log::set_max_level(level);
    result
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
    if quiet {
        log::set_max_level(LevelFilter::Warn);
        return;
    }
    log::set_max_level(match verbose {
        0 => LevelFilter::Info,
        1 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    });
}
