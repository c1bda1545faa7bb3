//! Attaches the programs that mark a process's table stale when it maps code.

use anyhow::Result;
use aya::programs::{FExit, RawTracePoint};
use aya::{Btf, Ebpf, Endianness};
use log::debug;

use super::program;

/// The function that writes the record of each new mapping.
pub const FUNCTION: &str = "perf_event_mmap";

/// The hooks last as long as `ebpf`. `function_id` is that of [`FUNCTION`] in the kernel's BTF.
pub fn attach(ebpf: &mut Ebpf, function_id: u32) -> Result<()> {
    after_record(ebpf, function_id).or_else(|error| {
        debug!(
            "fexit is not available ({}), so new mappings are noticed by a tracepoint",
            error.root_cause()
        );
        after_unlock(ebpf)
    })
}

fn after_record(ebpf: &mut Ebpf, function_id: u32) -> Result<()> {
    let btf = stand_in_btf(function_id)?;
    for name in ["after_record_1", "after_record_2"] {
        let program: &mut FExit = program(ebpf, name)?.try_into()?;
        program.load(FUNCTION, &btf)?;
        program.attach()?;
    }
    Ok(())
}

/// The second choice, since before Linux 6.4 every page fault takes this lock.
fn after_unlock(ebpf: &mut Ebpf) -> Result<()> {
    for name in ["after_unlock_1", "after_unlock_2"] {
        let program: &mut RawTracePoint = program(ebpf, name)?.try_into()?;
        program.load()?;
        program.attach("mmap_lock_released")?;
    }
    Ok(())
}

/// aya wants a parsed BTF only to look up the function's id. This one has the function at that id
/// and nothing else, and is far cheaper to parse than the kernel's.
fn stand_in_btf(function_id: u32) -> Result<Btf> {
    const POINTER: [u32; 3] = [0, 2 << 24, 0];
    const NAMED_FUNCTION: [u32; 3] = [1, 12 << 24, 0];
    let (types_len, strings) = (12 * function_id, format!("\0{FUNCTION}\0"));
    let header = [0x1_eb9f, 24, 0, types_len, types_len, strings.len() as u32];
    let types = (1..function_id).flat_map(|_| POINTER).chain(NAMED_FUNCTION);
    let bytes: Vec<u8> =
        header.into_iter().chain(types).flat_map(u32::to_ne_bytes).chain(strings.bytes()).collect();
    Ok(Btf::parse(&bytes, Endianness::default())?)
}
