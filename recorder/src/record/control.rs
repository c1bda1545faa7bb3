//! perf's `--control` protocol: commands arrive one per line on one pipe, and each is acknowledged
//! on another.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;

use crate::host::sys;
use crate::plan::options::{ControlChannel, Endpoint};

/// perf sends the string's NUL too, and clients rely on the length.
const ACK: &[u8] = b"ack\n\0";
/// Longer than any valid command, so a line that is truncated to this length is refused.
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
            // Opened for reading and writing, a FIFO neither waits for a peer nor ends when one
            // leaves.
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
    /// Must be called before the command is forked, so that it does not inherit the descriptors.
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

    /// Returns the complete lines that have arrived, without blocking.
    pub fn commands(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        // All that is pending, since no further wakeup comes for what is left unread.
        let mut buffer = vec![0; ioctl_fionread(&self.commands).unwrap_or(0) as usize];
        let len = if buffer.is_empty() { 0 } else { self.commands.read(&mut buffer).unwrap_or(0) };
        for &byte in &buffer[..len] {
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

    /// Skips the ack if its pipe is full: a client that reads no acks must not stall the recording.
    fn ack(&mut self) {
        if let Some(acks) = self.acks.as_mut().filter(|acks| is_ready(acks, PollFlags::OUT)) {
            let _ = acks.write(ACK);
        }
    }
}

/// How far the writer must have got before a command is acknowledged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Milestone {
    /// This many parts or snapshots are complete.
    Rotations(u64),
    /// The last file is complete.
    Finished,
}

/// The commands that are not acknowledged yet, in order. Each entry is a milestone and the number
/// of consecutive commands that wait for it.
#[derive(Default)]
pub struct Acks(VecDeque<(Milestone, u64)>);

impl Acks {
    pub fn defer_until(&mut self, milestone: Milestone) {
        match self.0.back_mut() {
            Some((last, commands)) if *last == milestone => *commands += 1,
            _ => self.0.push_back((milestone, 1)),
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.0.is_empty()
    }

    /// Acknowledges the commands whose milestones are reached. A command whose file is never
    /// written gets no ack.
    pub fn send_up_to(&mut self, control: &mut Control, reached: Milestone) {
        while let Some((_, commands)) = self.0.pop_front_if(|(needed, _)| *needed <= reached) {
            (0..commands).for_each(|_| control.ack());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn one_wakeup_reads_all_that_has_arrived() {
        let (mut client, ours) = UnixStream::pair().unwrap();
        let commands = OwnedFd::from(ours).into();
        let mut control = Control { commands, acks: None, partial_line: Vec::new() };
        assert!(control.commands().is_empty());
        client.write_all("ping\n".repeat(20_000).as_bytes()).unwrap();
        assert_eq!(control.commands().len(), 20_000);
    }
}
