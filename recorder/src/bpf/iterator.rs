//! Runs eBPF programs over all tasks of the host.

use std::io::{BufReader, ErrorKind, Read};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::Iter;
use zerocopy::{FromBytes, IntoBytes};

use super::hook::stand_in_btf;
use super::program;
use crate::host::btf::Btf;

const TASK_ITERATOR: &str = "bpf_iter_task";

pub fn load_task_iterator(ebpf: &mut Ebpf, name: &str, btf: &Btf) -> Result<()> {
    let id = btf.function_id(TASK_ITERATOR).context("the kernel has no iterator over tasks")?;
    let iterator: &mut Iter = program(ebpf, name)?.try_into()?;
    Ok(iterator.load("task", &stand_in_btf(TASK_ITERATOR, id)?)?)
}

/// Runs an iterator once, and calls `take` with each value that it outputs.
pub fn run_task_iterator<T: FromBytes + IntoBytes>(
    ebpf: &mut Ebpf,
    name: &str,
    mut take: impl FnMut(&T),
) -> Result<()> {
    let iterator: &mut Iter = program(ebpf, name)?.try_into()?;
    let link = iterator.attach()?;
    let mut output = BufReader::new(iterator.take_link(link)?.into_file()?);
    let mut value = T::new_zeroed();
    loop {
        match output.read_exact(value.as_mut_bytes()) {
            Ok(()) => take(&value),
            // The kernel returns EAGAIN after a million tasks that had nothing to output.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error).context("cannot list the host's threads"),
        }
    }
}
