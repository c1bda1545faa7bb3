//! Reads the running kernel's text, modules, build ids and vdso from /proc and /sys.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use super::procfs;
use crate::format::Pid;
use crate::format::side_band::{BuildId, map_bits};

pub const KALLSYMS: &str = "/proc/kallsyms";

/// Larger than any real kernel's text, for when /proc/iomem hides the size.
const ASSUMED_TEXT_BYTES: u64 = 64 << 20;

pub struct Module {
    pub name: String,
    pub start: u64,
    pub len: u64,
}

/// The symbol at the start of the kernel's text, and its address. `None` if addresses are hidden.
pub fn text_anchor() -> Option<(&'static str, u64)> {
    let lines = BufReader::new(File::open(KALLSYMS).ok()?).lines().map_while(Result::ok);
    let mut anchor = None;
    for line in lines {
        let address = u64::from_str_radix(line.split(' ').next()?, 16).ok()?;
        // `_text` is not listed on every architecture, and never lies after `_stext`.
        if line.ends_with(" _text") {
            anchor = Some(("_text", address));
            break;
        } else if line.ends_with(" _stext") {
            anchor = Some(("_stext", address));
        } else if anchor.is_some_and(|(_, stext)| address > stext) {
            break;
        }
    }
    anchor.filter(|&(_, address)| address != 0)
}

pub fn text_len() -> u64 {
    let regions = fs::read_to_string("/proc/iomem").unwrap_or_default();
    let code = regions.lines().find_map(|line| {
        let (first, last) = line.strip_suffix(" : Kernel code")?.trim().split_once('-')?;
        u64::from_str_radix(last, 16).ok()?.checked_sub(u64::from_str_radix(first, 16).ok()?)
    });
    code.filter(|&span| span > 0).map_or(ASSUMED_TEXT_BYTES, |span| span + 1)
}

pub fn modules() -> Vec<Module> {
    let parse = |line: &str| {
        let [name, len, _, _, _, start, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let start =
            u64::from_str_radix(start.strip_prefix("0x")?, 16).ok().filter(|&start| start != 0)?;
        Some(Module { name: name.into(), start, len: len.parse().ok()? })
    };
    fs::read_to_string("/proc/modules").unwrap_or_default().lines().filter_map(parse).collect()
}

pub fn build_id() -> Option<BuildId> {
    build_id_in_notes(&fs::read("/sys/kernel/notes").ok()?)
}

pub fn module_build_id(name: &str) -> Option<BuildId> {
    build_id_in_notes(&fs::read(format!("/sys/module/{name}/notes/.note.gnu.build-id")).ok()?)
}

fn build_id_in_notes(mut notes: &[u8]) -> Option<BuildId> {
    loop {
        let (header, rest) = notes.split_first_chunk::<12>()?;
        let [name_len, len, kind] =
            [0, 1, 2].map(|word| u32::from_ne_bytes(header.as_chunks().0[word]));
        let (name, rest) = rest.split_at_checked((name_len as usize).next_multiple_of(4))?;
        if kind == object::elf::NT_GNU_BUILD_ID && name == b"GNU\0" {
            return BuildId::new(rest.get(..len as usize)?);
        }
        notes = rest.get((len as usize).next_multiple_of(4)..)?;
    }
}

/// The vdso that this kernel gives to 64-bit processes.
#[expect(unsafe_code, reason = "memory that the kernel maps")]
pub fn vdso() -> Option<Vec<u8>> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let lines = maps.split(|&byte| byte == b'\n');
    let mut mappings = lines.filter_map(|line| procfs::parse_map(line, Pid::own()));
    let vdso = mappings.find(|it| it.path == b"[vdso]" && it.protection & map_bits::READ != 0)?;
    // /proc/self/mem would need no `unsafe`, but is closed to a binary with file capabilities.
    // SAFETY: the mapping is readable, never changes, and lasts as long as the process.
    let bytes = unsafe { std::slice::from_raw_parts(vdso.start as *const u8, vdso.len as usize) };
    Some(bytes.into())
}
