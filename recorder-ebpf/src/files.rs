//! Looks up the facts about the sampled code by the file that it is mapped from. See
//! `recorder_common::files`.

use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use recorder_common::files::UnknownFile;
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::names::{Key, Tables, UNKNOWN_FILES, mix};

use crate::decide::{scratch, settings};
use crate::fetch::{self, read_kernel_word};
use crate::names::{NameMap, Processes};
use crate::task;

/// The bits of a ctime's nanoseconds. The kernel keeps a flag above them.
const NANOSECOND_BITS: u64 = (1 << 30) - 1;

/// Learns the facts about the code at `address`. Returns 0 if they are unknown.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn learn_from_file(address: u64) -> u64 {
    let settings = settings();
    (settings.files.is_known() && learn(settings, address).is_some()).into()
}

#[inline(always)]
fn learn(settings: &Settings, address: u64) -> Option<()> {
    let unknown_file = &mut scratch()?.unknown_file;
    (unknown_file.address, unknown_file.key) = (address, Key([0; 2]));
    task::with_mapping(address, identify_callback, &mut 0);
    let scratch = scratch().filter(|it| it.unknown_file.key.0[0] != 0)?;
    let Some(dso) = NameMap.value_of_key(scratch.unknown_file.key) else {
        report_unknown_file(settings, scratch);
        return None;
    };
    let facts = NameMap.facts(NameMap.class_of_offset(dso, scratch.file_offset)?)?;
    scratch.values.learn(settings.tested.code, facts);
    Some(())
}

extern "C" fn identify_callback(_task: u64, mapping: u64, _: *mut u64) -> u64 {
    identify(mapping);
    black_box(0)
}

/// Stores the key of the mapping's file, and the sampled address's offset in it, in the scratch.
#[inline(always)]
fn identify(mapping: u64) -> Option<()> {
    let (layout, scratch) = (&settings().files, scratch()?);
    let file = read_kernel_word(mapping + layout.mapping_file).filter(|&file| file != 0)?;
    let inode = read_kernel_word(file + layout.inode)?;
    scratch.file_offset = scratch.unknown_file.address
        - read_kernel_word(mapping + layout.mapping_start)?
        + read_kernel_word(mapping + layout.mapping_first_page)? * layout.page_bytes;
    scratch.unknown_file.changed_at = read_kernel_word(inode + layout.change_seconds)?
        * 1_000_000_000
        + (read_kernel_word(inode + layout.change_nanoseconds)? & NANOSECOND_BITS);
    let name =
        read_kernel_word(read_kernel_word(file + layout.directory_entry)? + layout.name_hash)?;
    let mut hash = mix(mix(1, name), scratch.unknown_file.changed_at);
    hash = mix(hash, read_kernel_word(inode + layout.number)?);
    hash = mix(hash, read_kernel_word(inode + layout.size)?);
    scratch.unknown_file.key = Key::of_file(inode, hash);
    Some(())
}

/// Asks userspace about the file, unless the file's entry holds an unanswered report.
#[inline(always)]
fn report_unknown_file(settings: &Settings, scratch: &mut Scratch) -> Option<()> {
    let (entry, unknown_file) = (scratch.unknown_file.entry(), &mut scratch.unknown_file);
    NameMap.word(UNKNOWN_FILES.word(entry, UnknownFile::TIME)).filter(|&time| time == 0)?;
    unknown_file.pid = fetch::task_ids(settings)?.0.into();
    // SAFETY: the helper has no preconditions.
    unknown_file.time = unsafe { bpf_ktime_get_ns() };
    NameMap.set(
        UNKNOWN_FILES.word(entry, UnknownFile::SEAL),
        unknown_file.seal(scratch.file_offset),
    )?;
    for word in (0..UnknownFile::SEAL).rev() {
        NameMap.set(UNKNOWN_FILES.word(entry, word), unknown_file.words()[word as usize])?;
    }
    Some(())
}
