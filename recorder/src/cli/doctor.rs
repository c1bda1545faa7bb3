//! `recorder doctor`: prints what this user can record on this machine, and how to get the rest.

use std::io::Write;

use anyhow::{Result, ensure};

use super::input::stdout;
use crate::record::{self, Finding};

pub fn run() -> Result<()> {
    // Silence the messages of the trial recordings.
    log::set_max_level(log::LevelFilter::Off);
    let findings = record::examine();
    let mut out = stdout()?;
    for Finding { ability, outcome } in &findings {
        writeln!(out, "{}  {ability}", if outcome.is_ok() { "ok" } else { "no" })?;
        if let Err(error) = outcome {
            format!("{error:#}")
                .lines()
                .try_for_each(|line| writeln!(out, "      {}", line.trim()))?;
        }
    }
    out.flush()?;
    ensure!(
        findings[0].outcome.is_ok(),
        "nothing can be recorded here; see the first remedy above"
    );
    Ok(())
}
