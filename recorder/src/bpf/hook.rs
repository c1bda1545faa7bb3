//! Attaches the program that marks a process's list of mappings stale when the process maps code.
//!
//! The `mmap_lock` tracepoints are not used for this, since every process would pay for them.

use anyhow::{Context, Result};
use aya::programs::{FExit, KProbe, Program};
use aya::{Btf, Ebpf, Endianness};
use log::debug;

use super::program;

/// The function that writes the record of a new mapping for one event.
pub const FUNCTION: &str = "perf_event_mmap_output";

/// How the program learns that a process has mapped code. Neither way costs a process anything
/// unless some perf event watches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    /// From an fexit program or a kprobe, where the kernel writes the record of a new mapping.
    Hook,
    /// By reading the count of the address space's lock at each sample. Any other change to the
    /// process's mappings looks the same, if a side-band record has been written meanwhile.
    Lock,
}

/// Sets up the best way that the kernel allows. A hook lasts as long as `ebpf`. `function_id` is
/// the id of [`FUNCTION`] in the kernel's BTF.
pub fn watch(ebpf: &mut Ebpf, function_id: Option<u32>, has_lock_count: bool) -> Result<Watch> {
    let Err(error) = after_record(ebpf, function_id) else { return Ok(Watch::Hook) };
    debug!("fexit is not available: {}", error.root_cause());
    // A kprobe is the last choice: the kernel skips it whenever it would discard a sample, as
    // inside a map system call.
    if has_lock_count {
        return Ok(Watch::Lock);
    }
    // Before Linux 5.16, no function in the source file of `FUNCTION` can be probed.
    probe(ebpf, "before_record", FUNCTION)
        .or_else(|_| probe(ebpf, "before_any_record", "perf_output_begin"))
        .map(|()| Watch::Hook)
}

fn after_record(ebpf: &mut Ebpf, function_id: Option<u32>) -> Result<()> {
    let btf = stand_in_btf(FUNCTION, function_id.context("the kernel's BTF lacks the function")?)?;
    let program: &mut FExit = program(ebpf, "after_record")?.try_into()?;
    program.load(FUNCTION, &btf)?;
    Ok(program.attach().map(drop)?)
}

fn probe(ebpf: &mut Ebpf, name: &str, function: &str) -> Result<()> {
    let program: &mut KProbe = program(ebpf, name)?.try_into()?;
    program.load()?;
    Ok(program.attach(function, 0).map(drop)?)
}

/// Builds a BTF that has only `function`, at `function_id`. aya wants a parsed BTF only to look up
/// the function's id, and this is far cheaper to parse than the kernel's.
pub fn stand_in_btf(function: &str, function_id: u32) -> Result<Btf> {
    const FUNCTION_KIND: u32 = 12;
    btf_of_one_type(FUNCTION_KIND, function, function_id)
}

/// Attaches a program to a tracepoint, whether or not it takes the arguments with their types.
pub fn attach_to_tracepoint(
    ebpf: &mut Ebpf,
    name: &str,
    tracepoint: &str,
    btf: &crate::host::btf::Btf,
) -> Result<()> {
    const TYPEDEF_KIND: u32 = 8;
    let Program::BtfTracePoint(program) = program(ebpf, name)? else {
        return super::attach_raw_tracepoint(ebpf, name, tracepoint);
    };
    let typedef = format!("btf_trace_{tracepoint}");
    let id = btf.typedef_id(&typedef).with_context(|| format!("the BTF lacks {tracepoint}"))?;
    program.load(tracepoint, &btf_of_one_type(TYPEDEF_KIND, &typedef, id)?)?;
    program.attach().map(drop).with_context(|| format!("cannot hook {tracepoint}"))
}

fn btf_of_one_type(kind: u32, name: &str, id: u32) -> Result<Btf> {
    const POINTER: [u32; 3] = [0, 2 << 24, 0];
    let types_len = 12 * id;
    let strings = format!("\0{name}\0");
    let header = [0x1_eb9f, 24, 0, types_len, types_len, strings.len() as u32];
    let types = (1..id).flat_map(|_| POINTER).chain([1, kind << 24, 0]);
    let bytes: Vec<u8> =
        header.into_iter().chain(types).flat_map(u32::to_ne_bytes).chain(strings.bytes()).collect();
    Ok(Btf::parse(&bytes, Endianness::default())?)
}
