//! perf's `--control` protocol: a command on each line of one pipe, and an ack for it on another.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::host::sys;
use crate::plan::options::{ControlChannel, Endpoint};

/// perf sends the string's NUL too, and clients count on the length.
const ACK: &[u8] = b"ack\n\0";
/// More than any command may have, so one that is cut here is refused.
const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Control {
    commands: File,
    acks: Option<File>,
    partial_line: Vec<u8>,
}

fn open(endpoint: &Endpoint) -> Result<File> {
    match endpoint {
        Endpoint::Descriptor(number) => sys::adopt(*number).with_context(|| {
            format!("--control: descriptor {number} is not open; open it in the calling shell")
        }),
        Endpoint::Fifo(path) => {
            let is_fifo = path.metadata().is_ok_and(|file| file.file_type().is_fifo());
            ensure!(is_fifo, "--control: {} is not a FIFO; make it with mkfifo", path.display());
            // With both directions, it neither waits for a peer nor ends when one leaves.
            File::options()
                .read(true)
                .write(true)
                .open(path)
                .with_context(|| format!("--control: cannot open {}", path.display()))
        }
    }
}

fn is_ready(file: &File, wanted: PollFlags) -> bool {
    poll(&mut [PollFd::new(file, wanted)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

impl Control {
    /// Must come before the command is forked, which is not to inherit the descriptors.
    pub fn open(channel: &ControlChannel) -> Result<Self> {
        let commands = open(&channel.commands)?;
        ensure!(
            !commands.metadata()?.is_file(),
            "--control: commands must come from a pipe or a socket, not a file"
        );
        Ok(Self {
            commands,
            acks: channel.acks.as_ref().map(open).transpose()?,
            partial_line: Vec::new(),
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.commands.as_fd()
    }

    /// The complete lines that have come. It never waits.
    pub fn commands(&mut self) -> Vec<String> {
        let (mut lines, mut buffer) = (Vec::new(), [0; 1 << 16]);
        let len = is_ready(&self.commands, PollFlags::IN)
            .then(|| self.commands.read(&mut buffer).ok())
            .flatten();
        for &byte in &buffer[..len.unwrap_or(0)] {
            if matches!(byte, b'\n' | 0) {
                let line = std::mem::take(&mut self.partial_line);
                let line = if line.len() < MAX_LINE_BYTES { line.trim_ascii() } else { &line };
                lines.push(String::from_utf8_lossy(line).into_owned());
            } else if self.partial_line.len() < MAX_LINE_BYTES {
                self.partial_line.push(byte);
            }
        }
        lines.retain(|line| !line.is_empty());
        lines
    }

    /// A client that reads no acks must not stall the recording, so it then gets none.
    fn ack(&mut self) {
        if let Some(acks) = self.acks.as_mut().filter(|acks| is_ready(acks, PollFlags::OUT)) {
            let _ = acks.write(ACK);
        }
    }
}

/// What must be written before a command is acknowledged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    /// So many parts or snapshots.
    Rotations(u64),
    /// The last file.
    Finished,
}

/// The commands that are not acknowledged yet, in order, as runs with the same condition.
#[derive(Default)]
pub struct Acks(VecDeque<(Due, u64)>);

impl Acks {
    pub fn owe(&mut self, due: Due) {
        match self.0.back_mut() {
            Some((last, commands)) if *last == due => *commands += 1,
            _ => self.0.push_back((due, 1)),
        }
    }

    pub fn are_owed(&self) -> bool {
        !self.0.is_empty()
    }

    /// A command whose file never gets written gets no ack.
    pub fn pay(&mut self, control: &mut Control, written: Due) {
        while let Some((_, commands)) = self.0.pop_front_if(|(due, _)| *due <= written) {
            (0..commands).for_each(|_| control.ack());
        }
    }
}
