//! Messages on standard error, at the verbosity that `-q` and `-v` choose.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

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
    let lines: Vec<_> =
        message.split('\n').map(|line| crate::text::printable(line.as_bytes())).collect();
    let _ = std::io::stderr().write_all(lines.join("\n").as_bytes());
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
