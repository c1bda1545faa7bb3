//! Looks the sampled code up by its file. See `recorder_common::files`.

use core::hint::black_box;

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use recorder_common::files::Sighting;
use recorder_common::kernel::{Scratch, Settings};
use recorder_common::names::{Key, SIGHTINGS, Tables, mix};

use crate::decide::{scratch, settings};
use crate::fetch::{self, read_kernel_word};
use crate::names::Names;
use crate::task;

/// The kernel keeps a flag above them.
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
    let sighting = &mut scratch()?.sighting;
    (sighting.address, sighting.key) = (address, Key([0; 2]));
    task::with_mapping(address, note_file, &mut 0);
    let scratch = scratch().filter(|it| it.sighting.key.0[0] != 0)?;
    let Some(dso) = Names.value_of_key(scratch.sighting.key) else {
        leave_sighting(settings, scratch);
        return None;
    };
    let facts = Names.facts(Names.class_of_offset(dso, scratch.file_offset)?)?;
    scratch.values.learn(settings.tested.code, facts);
    Some(())
}

extern "C" fn note_file(_task: u64, mapping: u64, _: *mut u64) -> u64 {
    identify(mapping);
    black_box(0)
}

#[inline(always)]
fn identify(mapping: u64) -> Option<()> {
    let (layout, scratch) = (&settings().files, scratch()?);
    let file = read_kernel_word(mapping + layout.mapping_file).filter(|&file| file != 0)?;
    let inode = read_kernel_word(file + layout.inode)?;
    scratch.file_offset = scratch.sighting.address
        - read_kernel_word(mapping + layout.mapping_start)?
        + read_kernel_word(mapping + layout.mapping_first_page)? * layout.page_bytes;
    scratch.sighting.changed_at = read_kernel_word(inode + layout.change_seconds)? * 1_000_000_000
        + (read_kernel_word(inode + layout.change_nanoseconds)? & NANOSECOND_BITS);
    let name =
        read_kernel_word(read_kernel_word(file + layout.directory_entry)? + layout.name_hash)?;
    let mut hash = mix(mix(1, name), scratch.sighting.changed_at);
    hash = mix(hash, read_kernel_word(inode + layout.number)?);
    hash = mix(hash, read_kernel_word(inode + layout.size)?);
    scratch.sighting.key = Key::of_file(inode, hash);
    Some(())
}

#[inline(always)]
fn leave_sighting(settings: &Settings, scratch: &mut Scratch) -> Option<()> {
    let (entry, sighting) = (scratch.sighting.entry(), &mut scratch.sighting);
    Names.word(SIGHTINGS.word(entry, Sighting::TIME)).filter(|&time| time == 0)?;
    sighting.pid = fetch::task_ids(settings)?.0.into();
    // SAFETY: the helper has no preconditions.
    sighting.time = unsafe { bpf_ktime_get_ns() };
    Names.set(SIGHTINGS.word(entry, Sighting::SEAL), sighting.seal(scratch.file_offset))?;
    for word in (0..Sighting::SEAL).rev() {
        Names.set(SIGHTINGS.word(entry, word), sighting.words()[word as usize])?;
    }
    Some(())
}
