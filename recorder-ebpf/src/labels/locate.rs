//! Finds the [`Location`]s that apply to a thread.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::labels::{Location, MAX_LABELS, Origin, WAYS, Workspace, key, recipe_number};

use super::{label_settings, tables, word, workspace};
use crate::decide::settings;
use crate::fetch;

#[map]
static LABEL_LOCATIONS: Array<Location> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The bits of a ctime's nanoseconds. The kernel keeps a flag above them.
const NANOSECOND_BITS: u64 = (1 << 30) - 1;

/// For [`find_location`]: which of the workspace's locations to fill.
const OF_PROCESS: u64 = 0;
const OF_SITE: u64 = 1;

/// Returns 0 if the table lacks the key.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_location(owner: u64, key: u64, which: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    copy_location(key, if which == OF_SITE { &mut work.of_site } else { &mut work.of_process })
}

#[inline(always)]
fn copy_location(key: u64, room: &mut Location) -> u64 {
    for index in (key::first_index(key)..).take(WAYS as usize) {
        if let Some(found) = LABEL_LOCATIONS.get(index).filter(|found| found.key == key) {
            *room = *found;
            // Userspace clears the key while it rewrites an entry, so it is checked again.
            if black_box(found).key == key && room.is_ambiguous == 0 {
                return 1;
            }
            break;
        }
    }
    room.recipes = [recipe_number::UNLOCATED; MAX_LABELS];
    0
}

/// 0 if the process is in a pid namespace that has no number for it.
#[inline(always)]
fn pid_of(work: &Workspace) -> u64 {
    if work.pid != 0 { work.pid } else { fetch::task_ids(settings()).map_or(0, |ids| ids.0.into()) }
}

/// Whether the labels need the location of a thread's process.
#[inline(always)]
pub fn is_needed() -> bool {
    let labels = label_settings();
    labels.checks_access != 0 || labels.has(Origin::Variable) || labels.has(Origin::Goroutine)
}

/// Fills the workspace's locations. Returns 0 if the process may not be read.
#[inline(always)]
pub fn locate(owner: u64, work: &mut Workspace) -> u64 {
    let checks_access = label_settings().checks_access != 0;
    if label_settings().has(Origin::Argument) {
        find_location(owner, work.site, OF_SITE);
    }
    work.shift = 0;
    if !is_needed() {
        1
    } else if work.thread.address_space == 0 {
        work.of_process.recipes = [recipe_number::NONE; MAX_LABELS];
        (!checks_access).into()
    } else if !checks_access && copy_location(work.thread.key, &mut work.of_process) != 0 {
        1
    } else {
        locate_otherwise(owner)
    }
}

/// By the process's pid, or else by its program.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn locate_otherwise(owner: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let by_pid = find_location(owner, key::with_pid(work.thread.key, pid_of(work)), OF_PROCESS);
    if by_pid != 0 || label_settings().checks_access != 0 {
        return by_pid;
    }
    let (space, layout) = (work.thread.address_space, &label_settings().memory);
    let inode = word(word(space + layout.program) + layout.inode);
    let changed_at = word(inode + layout.change_seconds) * 1_000_000_000
        + (word(inode + layout.change_nanoseconds) & NANOSECOND_BITS);
    work.shift = word(space + layout.code_start);
    let code_bytes = word(space + layout.code_end).wrapping_sub(work.shift);
    let key = key::of_program(word(inode + layout.size), changed_at, code_bytes);
    find_location(owner, key, OF_PROCESS);
    black_box(1)
}

/// Asks userspace to publish the location of the thread's process.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ask_for_location(owner: u64) -> u64 {
    if let (Some(work), Some(tables)) = (workspace(owner), tables()) {
        let pid = pid_of(work);
        tables.wanted[pid as usize % tables.wanted.len()] = pid;
    }
    black_box(0)
}
