//! Reads the labels of a sample or a call. See `recorder_common::labels`.
//!
//! The work is split into global functions, each of which takes the `owner` of its workspace: one of
//! the two on this CPU, or the key of a call. A probe's program can be preempted, so the labels of a
//! call are read straight into memory that belongs to its thread.
//!
//! Under the mitigations of some CPUs, each return from a function or a helper costs as much as a
//! hundred instructions. So the way to a variable has as few as the verifier allows.

pub mod calls;
mod expression;
mod locate;
mod matching;
#[cfg(feature = "probes")]
pub mod new_call;
mod object;
mod text;

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};
use recorder_common::labels::fold::State;
use recorder_common::labels::{
    Entry, EntryHeader, LabelSettings, List, MAX_LABELS, MAX_LIST_BYTES, Origin, Tables, Workspace,
    flag, key, kind,
};

use crate::decide::settings;
use crate::fetch::read_kernel_word;
use crate::source::Source;
use crate::task;

/// The owner for the sample that the running thread is taking.
const SAMPLED: u64 = 0;
/// The owner for a thread that the iterator over tasks reports, which other programs can interrupt.
const SURVEYED: u64 = 1;

#[map]
static LABEL_WORK: PerCpuArray<Workspace> = PerCpuArray::with_max_entries(2, 0);

#[map]
static LABEL_TABLES: Array<Tables> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
fn label_settings() -> &'static LabelSettings {
    &settings().labels
}

/// `None` if there are no labels, which makes the rest of a global function dead code.
#[inline(always)]
fn workspace(owner: u64) -> Option<&'static mut Workspace> {
    if !label_settings().are_on() {
        return None;
    } else if cfg!(feature = "probes") && owner > SURVEYED {
        return calls::workspace_of_call(owner);
    }
    // SAFETY: the entry belongs to this CPU, where the programs of one owner never nest.
    LABEL_WORK.get_ptr_mut(owner as u32).map(|work| unsafe { &mut *work })
}

/// Like [`workspace`], for code that only labels of one origin need.
#[inline(always)]
fn workspace_for(owner: u64, origin: Origin) -> Option<&'static mut Workspace> {
    if label_settings().has(origin) { workspace(owner) } else { None }
}

#[inline(always)]
fn tables() -> Option<&'static mut Tables> {
    // SAFETY: the entry holds only numbers, and programs only store whole words in `wanted`.
    LABEL_TABLES.get_ptr_mut(0).map(|tables| unsafe { &mut *tables })
}

/// A word of the kernel's memory, or 0 if it cannot be read.
#[inline(always)]
fn word(address: u64) -> u64 {
    read_kernel_word(address).unwrap_or(0)
}

#[inline(always)]
fn entry_at(list: &mut List, offset: u64) -> &'static mut Entry {
    let offset = black_box(offset) as usize & (MAX_LIST_BYTES - 8);
    // SAFETY: the list has room for an entry at any such offset, and lives as long as its map.
    unsafe { &mut *list.bytes.as_mut_ptr().add(offset).cast() }
}

/// The entry that is being written. `None` if the list is full.
#[inline(always)]
fn open_entry(work: &mut Workspace) -> Option<&'static mut Entry> {
    let len = work.list.len;
    (len < MAX_LIST_BYTES as u64).then(|| entry_at(&mut work.list, len))
}

#[inline(always)]
fn put_word(entry: &mut Entry, offset: usize, word: u64) {
    // SAFETY: the offset is masked to lie within the payload.
    unsafe { entry.payload.as_mut_ptr().add(offset % 1024).cast::<u64>().write_unaligned(word) };
}

#[inline(always)]
fn payload_word(entry: &Entry, index: usize) -> u64 {
    // SAFETY: the index is masked to lie within the payload, which is aligned.
    unsafe { entry.payload.as_ptr().cast::<u64>().add(index % 128).read() }
}

/// Gives the open entry a word as its payload, and returns `kind`.
#[inline(always)]
fn put_number(entry: &mut Entry, kind: u8, number: u64) -> u64 {
    put_word(entry, 0, number);
    entry.header.len = 8;
    kind.into()
}

/// The size of an entry in a list.
#[inline(always)]
fn padded_size(header: &EntryHeader) -> u64 {
    8 + ((u64::from(header.len) + 7) & !7)
}

/// Adds the open entry to the list as one of this `kind`, and opens another for the same label.
#[inline(always)]
fn close_entry(owner: u64, kind: u64) -> Option<()> {
    let work = workspace(owner)?;
    let entry = open_entry(work)?;
    entry.header.kind = kind as u8;
    // The rest of the last word may be of another process.
    put_word(entry, black_box(entry.header.len).into(), 0);
    let label = entry.header.label;
    work.starts[usize::from(label) % MAX_LABELS] = work.list.len as u16;
    work.list.len += padded_size(&entry.header);
    open_entry(work)?.header = EntryHeader { label, ..EntryHeader::default() };
    Some(())
}

/// Fills the list. The fields of the workspace that describe the thread must have been set.
#[inline(always)]
fn read_all(owner: u64) -> Option<()> {
    let work = workspace(owner)?;
    (work.list.len, work.starts) = (0, [u16::MAX; MAX_LABELS]);
    let may_read = locate::locate(owner, work);
    for label in (0..MAX_LABELS as u64).take_while(|&it| black_box(it) < label_settings().count) {
        read_label(owner, label, may_read);
    }
    Some(())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_label(owner: u64, label: u64, may_read: u64) -> u64 {
    let Some(entry) = workspace(owner).and_then(open_entry) else { return 0 };
    entry.header = EntryHeader { label: label as u8, ..EntryHeader::default() };
    let origin = label_settings().origins[black_box(label) as usize % MAX_LABELS];
    let is = |wanted: Origin| label_settings().has(wanted) && origin == wanted as u8;
    let kind = if may_read == 0 {
        kind::UNLOCATED.into()
    } else if is(Origin::Variable) || is(Origin::Argument) || is(Origin::Goroutine) {
        expression::read_expression(owner, label, is(Origin::Argument).into())
    } else if is(Origin::CallArgument) {
        calls::copy_label_of_call(owner, label)
    } else if is(Origin::Object) {
        object::read_object(owner)
    } else if is(Origin::SystemCall) {
        object::read_system_call(owner)
    } else if is(Origin::CommandLine) {
        read_command_line(owner)
    } else {
        kind::NONE.into()
    };
    if kind == kind::TEXT.into() && black_box(&*entry).header.fold != 0 {
        text::fold_text(owner);
    } else if kind == kind::UNLOCATED.into() {
        locate::ask_for_location(owner);
    }
    close_entry(owner, kind);
    black_box(0)
}

/// Like the other `read_` functions, it fills the open entry and returns its kind.
#[inline(always)]
fn read_command_line(owner: u64) -> u64 {
    let Some(work) = workspace(owner).filter(|work| work.thread.address_space != 0) else {
        return kind::NONE.into();
    };
    let layout = &label_settings().memory;
    let start = word(work.thread.address_space + layout.arguments_start);
    let end = word(work.thread.address_space + layout.arguments_end);
    // During an exec, they are not set yet.
    let Some(entry) = open_entry(work).filter(|_| start < end) else { return kind::UNKNOWN.into() };
    (entry.header.flags, entry.header.fold) = (flag::COUNTED, State::Line as u16);
    text::read_text(owner, start, end - start - 1)
}

/// `task` is a pointer whose type the verifier knows, so that its members take no helper.
#[inline(always)]
fn describe_thread(work: &mut Workspace, task: u64) {
    let (labels, layout) = (label_settings(), &settings().task);
    // A variable needs no register.
    if labels.used != 1 << Origin::Variable as u8 {
        work.thread.registers = task::user_registers(settings(), task);
    }
    let space = task::member::<u64>(task, layout.address_space);
    (work.thread.task, work.thread.address_space) = (task, space);
    if space != 0 && locate::is_needed() {
        let member = |offset| task::member::<u64>(space, offset);
        work.thread.key =
            key::of_process(member(layout.main_stack_top), member(labels.memory.code_pages));
    }
}

/// Called when the program begins on a sample.
#[inline(always)]
pub fn forget() {
    if let Some(work) = workspace(SAMPLED) {
        work.is_current = 0;
    }
}

/// Reads the sample's labels, unless that has been done.
#[inline(always)]
pub fn read(source: impl Source) {
    if label_settings().are_on() {
        read_labels_of_sample(source.state(), source.has_kernel_frames().into(), source.site());
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_labels_of_sample(state: u64, in_kernel: u64, site: u64) -> u64 {
    if let Some(work) = workspace(SAMPLED).filter(|work| work.is_current == 0) {
        (work.is_current, work.state, work.in_kernel, work.site) = (1, state, in_kernel, site);
        describe_thread(work, task::current());
        read_all(SAMPLED);
    }
    black_box(0)
}

/// Sets the facts about the sample's labels, if the filter has any.
#[inline(always)]
pub fn learn(source: impl Source) {
    if matching::has_tests() {
        read(source);
        matching::test_labels();
    }
}

/// Puts `front` in front of a list, and returns the address and the size of the two together.
#[inline(always)]
fn with_front(list: &mut List, front: &[u8]) -> (*mut u8, u64) {
    let start = list.prefix.len() - front.len();
    list.prefix[start..].copy_from_slice(front);
    let len = black_box(list.len).min(size_of_val(&list.bytes) as u64);
    // SAFETY: the offset is within the prefix.
    (unsafe { (&raw mut *list).cast::<u8>().add(start) }, front.len() as u64 + 8 + len)
}

/// The sample's raw data followed by its labels, which must have been read. `None` if there are none.
#[inline(always)]
pub fn after_raw_data(raw: &[u8]) -> Option<(*mut u8, u64)> {
    Some(with_front(&mut workspace(SAMPLED)?.list, raw))
}

/// The labels of a thread that is off its CPU. `typed_task` is the task as a pointer whose type the
/// verifier knows.
#[cfg(feature = "waits")]
#[inline(always)]
pub fn of_waiting_thread(
    typed_task: u64,
    report: &recorder_common::waits::OpenWait,
) -> Option<&'static List> {
    let work = workspace(SURVEYED)?;
    (work.pid, work.state) = (report.pid.into(), report.wait.state.into());
    (work.is_surveyed, work.in_kernel) = (1, 1);
    describe_thread(work, typed_task);
    read_all(SURVEYED)?;
    Some(&workspace(SURVEYED)?.list)
}
