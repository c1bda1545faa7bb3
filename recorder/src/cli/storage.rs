//! The flags for long recordings: parts, limits, the flight recorder and remote control.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::values;
use crate::plan::options::{ControlChannel, Endpoint, Overwrite, Retention, SwitchOutput};
use crate::quantity::{self, Unit};

#[derive(clap::Args)]
#[command(next_help_heading = "Long recordings")]
pub struct StorageArgs {
    /// Start a new file on SIGUSR2 (`signal`), at a size such as 100M, or after a time such as 30s
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "signal", value_parser = switch)]
    switch_output: Option<SwitchOutput>,
    /// Keep only this many of the latest parts or snapshots
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    switch_max_files: Option<u32>,
    /// Stop once this much is written, such as 1G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
    /// Keep only the latest samples, in memory, and write them on SIGUSR2 and at exit [default
    /// size: the rings']
    #[arg(long, value_name = "SIZE", num_args = 0..=1, require_equals = true, default_missing_value = "rings", value_parser = overwrite)]
    overwrite: Option<Overwrite>,
    /// Take enable, disable, filter, snapshot, stop, ping and evlist from fifo:CTL[,ACK] or
    /// fd:CTL[,ACK]
    #[arg(long, value_name = "CHANNEL", value_parser = control)]
    pub control: Option<ControlChannel>,
}

impl StorageArgs {
    pub fn retention(&self) -> Result<Retention> {
        let retention = Retention {
            switch: self.switch_output,
            max_files: self.switch_max_files.map(|files| files as usize),
            max_bytes: self.max_size,
            overwrite: self.overwrite,
        };
        ensure!(
            retention.max_files.is_none() || retention.has_several_files(),
            "--switch-max-files needs --switch-output or --overwrite"
        );
        let grows = self.max_size.is_some()
            || self.switch_output.is_some_and(|switch| switch.bytes.is_some());
        ensure!(
            self.overwrite.is_none() || !grows,
            "--overwrite writes nothing until asked, so no size is ever reached; use --overwrite=SIZE"
        );
        Ok(retention)
    }
}

pub fn size(text: &str) -> Result<u64, String> {
    let bytes = match quantity::parse(text) {
        Ok((bytes, Unit::Size | Unit::None)) => Some(bytes),
        _ => text.strip_suffix('B').and_then(quantity::integer),
    };
    bytes.filter(|&bytes| bytes > 0).ok_or("give a size above 0, such as 500K, 100M or 2G".into())
}

fn overwrite(text: &str) -> Result<Overwrite, String> {
    if text == "rings" {
        return Ok(Overwrite::LikeRings);
    }
    match size(text) {
        Ok(bytes @ 4096..=0x100_0000_0000) => Ok(Overwrite::Bytes(bytes as usize)),
        _ => Err("give a size from 4K to 1T".into()),
    }
}

/// As in perf, `m` is minutes and `M` is megabytes.
fn switch(text: &str) -> Result<SwitchOutput, String> {
    const SHORTEST: Duration = Duration::from_millis(10);
    let mut switch = SwitchOutput::default();
    for word in text.split(',').map(str::trim).filter(|word| *word != "signal") {
        match word.chars().last() {
            Some('s' | 'm' | 'h' | 'd') => {
                switch.interval = Some(values::duration(word)?.max(SHORTEST));
            }
            Some('B' | 'K' | 'k' | 'M' | 'G' | 'T') => switch.bytes = Some(size(word)?),
            _ => {
                return Err(
                    "give `signal`, a size with a unit such as 100M, or a time such as 30s or 5m"
                        .into(),
                );
            }
        }
    }
    Ok(switch)
}

fn control(text: &str) -> Result<ControlChannel, String> {
    let parse = || {
        let (kind, names) = text.split_once(':')?;
        let endpoint = |name: &str| match kind {
            "fifo" if !name.is_empty() => Some(Endpoint::Fifo(name.into())),
            "fd" => name.parse().ok().filter(|&number| number >= 0).map(Endpoint::Descriptor),
            _ => None,
        };
        Some(match names.split_once(',') {
            Some((commands, acks)) => {
                ControlChannel { commands: endpoint(commands)?, acks: Some(endpoint(acks)?) }
            }
            None => ControlChannel { commands: endpoint(names)?, acks: None },
        })
    };
    parse().ok_or("give fifo:CTL[,ACK] or fd:CTL[,ACK]".into())
}
