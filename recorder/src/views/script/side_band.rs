//! The text of the records that `--show-*-events` asks for.

use crate::format::record::{Kind, Record, misc};
use crate::format::side_band::{FileIdentity, Mmap, SideBand, map_bits};
use crate::text::printable;

/// Formats a record as perf does. `None` if it is truncated or of an unsupported type.
pub fn describe(record: Record) -> Option<String> {
    let halves = |word: u64| (word as i32, (word >> 32) as i32);
    let details = match (record.kind(), SideBand::parse(record)) {
        (kind, Some(SideBand::Mmap(map))) => mapping(&map, kind),
        (_, Some(SideBand::Comm(comm))) => {
            format!(
                "{}: {}:{}/{}",
                if comm.exec { " exec" } else { "" },
                printable(comm.name),
                comm.pid.0,
                comm.tid.0
            )
        }
        (_, Some(SideBand::Fork(task) | SideBand::Exit(task))) => {
            format!("({}:{}):({}:{})", task.pid.0, task.tid.0, task.parent_pid.0, task.parent_tid.0)
        }
        (_, Some(SideBand::Cgroup { id, path })) => format!(" cgroup: {id} {}", printable(path)),
        (_, Some(SideBand::KernelSymbol(symbol))) => {
            let kind = record.word(1)? >> 32 & 0xffff;
            let start = symbol.start;
            let len = symbol.len;
            let flags = u8::from(symbol.removed);
            format!(
                " addr {start:x} len {len} type {kind} flags {flags:#x} name {}",
                printable(symbol.name)
            )
        }
        (Kind::LOST, _) => format!(" lost {}", record.word(1)?),
        (Kind::LOST_SAMPLES, _) => {
            format!(
                " {} {}",
                if record.misc() & misc::LOST_SAMPLES_BPF != 0 { "filtered" } else { "lost" },
                record.word(0)?
            )
        }
        (Kind::SWITCH, _) => format!(" {}", direction(record)),
        (Kind::SWITCH_CPU_WIDE, _) => {
            let other = if record.misc() & misc::SWITCH_OUT != 0 { "next" } else { "prev" };
            let (pid, tid) = halves(record.word(0)?);
            format!(" {}  {other} pid/tid: {pid:5}/{tid:<5}", direction(record))
        }
        (Kind::NAMESPACES, _) => {
            let (pid, tid) = halves(record.word(0)?);
            format!(
                " {pid}/{tid} - nr_namespaces: {}\n\t\t[{}]",
                record.word(1)?,
                namespaces(record)?
            )
        }
        (Kind::BPF_EVENT, _) => {
            let word = record.word(0)?;
            format!(" type {}, flags {}, id {}", word as u16, (word >> 16) as u16, word >> 32)
        }
        (Kind::FINISHED_ROUND, _) => String::new(),
        _ => return None,
    };
    Some(format!("PERF_RECORD_{}{details}", record.kind().name()?))
}

fn direction(record: Record) -> &'static str {
    match (record.misc() & misc::SWITCH_OUT != 0, record.misc() & misc::SWITCH_OUT_PREEMPT != 0) {
        (false, _) => "IN         ",
        (true, false) => "OUT        ",
        (true, true) => "OUT preempt",
    }
}

/// Formats a number like C's `%#x`, which prints zero without `0x`.
fn hex(value: u64) -> String {
    if value == 0 { "0".into() } else { format!("{value:#x}") }
}

fn mapping(map: &Mmap, kind: Kind) -> String {
    let letter = |bit, letter| if map.protection & bit != 0 { letter } else { '-' };
    let (identity, access) = if kind == Kind::MMAP {
        (String::new(), if map.is_executable() { "x" } else { "r" }.into())
    } else {
        let sharing = if map.flags & map_bits::SHARED != 0 { 's' } else { 'p' };
        let access = [
            letter(map_bits::READ, 'r'),
            letter(map_bits::WRITE, 'w'),
            letter(map_bits::EXECUTE, 'x'),
            sharing,
        ];
        let identity = match map.identity {
            FileIdentity::Build(id) => format!(" <{id}>"),
            FileIdentity::Inode { major, minor, inode, generation } => {
                format!(" {major:02x}:{minor:02x} {inode} {generation}")
            }
        };
        (identity, String::from_iter(access))
    };
    let [start, len, offset] = [map.start, map.len, map.file_offset].map(hex);
    format!(
        " {}/{}: [{start}({len}) @ {offset}{identity}]: {access} {}",
        map.pid.0,
        map.tid.0,
        printable(map.path)
    )
}

fn namespaces(record: Record) -> Option<String> {
    const NAMES: [&str; 7] = ["net", "uts", "ipc", "pid", "user", "mnt", "cgroup"];
    let describe = |index: usize| {
        let device = record.word(2 + 2 * index)?;
        let inode = hex(record.word(3 + 2 * index)?);
        let line_break = if index > 0 && index.is_multiple_of(4) { "\n\t\t " } else { "" };
        Some(format!(
            "{line_break}{index}/{}: {device}/{inode}",
            NAMES.get(index).unwrap_or(&"UNKNOWN")
        ))
    };
    Some((0..record.word(1)? as usize).map(describe).collect::<Option<Vec<_>>>()?.join(", "))
}
