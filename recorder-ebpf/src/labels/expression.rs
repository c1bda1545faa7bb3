//! Reads the labels that have recipes: expressions, and the labels of a goroutine.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::bpf_probe_read_user;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::interpreter::Memory;
use recorder_common::kernel::Architecture;
use recorder_common::labels::path::{Failure, Path, Recipe, Thread, form, start};
use recorder_common::labels::{
    MAX_GO_LABELS, MAX_LABELS, Origin, ThreadAddresses, Workspace, flag, kind, recipe_number,
};

use super::text::read_text;
use super::{
    close_entry, label_settings, open_entry, put_number, put_word, word, workspace, workspace_for,
};
use crate::decide::settings;
use crate::fetch::{read_kernel_word, read_user_word};

#[map]
static LABEL_RECIPES: Array<Recipe> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The result of a function that has stored a value. The others are those of [`Failure`].
const FOUND: u64 = 0xff;

struct RunningThread<'a>(&'a ThreadAddresses);

impl Memory for RunningThread<'_> {
    #[inline(always)]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        // SAFETY: the buffer has the given size, and the helper checks the address.
        unsafe {
            bpf_probe_read_user(into.as_mut_ptr().cast(), into.len() as u32, address as _) == 0
        }
    }
}

impl Thread for RunningThread<'_> {
    #[inline(always)]
    fn architecture(&self) -> Architecture {
        settings().architecture
    }

    #[inline(always)]
    fn register(&self, index: u8) -> Option<u64> {
        read_kernel_word(self.0.registers + 8 * u64::from(index))
    }

    #[inline(always)]
    fn thread_pointer(&self) -> u64 {
        word(self.0.task + settings().task.thread_pointer)
    }

    #[inline(always)]
    fn record(&self) -> u64 {
        self.0.record
    }

    #[inline(always)]
    fn kernel_word(&self, address: u64) -> Option<u64> {
        read_kernel_word(address)
    }
}

#[inline(always)]
fn path_of(recipe: &Recipe, is_length: u64) -> &Path {
    if is_length != 0 { &recipe.length } else { &recipe.value }
}

#[inline(always)]
fn status(outcome: Result<(), Failure>) -> u64 {
    outcome.map_or_else(|failure| failure as u64, |()| FOUND)
}

/// Stores the first value of one of a recipe's paths in the workspace.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn start_path(owner: u64, recipe: u64, is_length: u64, base: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let Some(recipe) = LABEL_RECIPES.get(recipe as u32) else { return 0 };
    status(path_of(recipe, is_length).begin(&RunningThread(&work.thread), base, &mut work.value))
}

/// Replaces that value with the one that the path leads to.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn follow_path(owner: u64, recipe: u64, is_length: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let Some(recipe) = LABEL_RECIPES.get(recipe as u32) else { return 0 };
    let is_address = is_length == 0 && recipe.is_address();
    let thread = RunningThread(&work.thread);
    status(path_of(recipe, is_length).follow(&thread, &mut work.value, is_address))
}

#[inline(always)]
fn evaluate(
    owner: u64,
    work: &mut Workspace,
    path: &Path,
    [recipe, is_length, base]: [u64; 3],
) -> u64 {
    if path.start == start::ZERO && path.loads == 0 && path.left_shift == 0 {
        work.value = path.addend;
        return FOUND;
    } else if path.start == start::BASE {
        work.value = base;
    } else if let failure @ ..FOUND = start_path(owner, recipe, is_length, base) {
        return failure;
    }
    follow_path(owner, recipe, is_length)
}

#[inline(always)]
pub fn read_expression(owner: u64, label: u64, is_of_site: u64) -> u64 {
    let Some(work) = workspace(owner) else { return 0 };
    let Some(entry) = open_entry(work) else { return 0 };
    let location = if is_of_site != 0 { &work.of_site } else { &work.of_process };
    let label = black_box(label) as usize % MAX_LABELS;
    let (number, base) = (location.recipes[label], location.bases[label].wrapping_add(work.shift));
    match number {
        recipe_number::UNLOCATED if is_of_site == 0 => return kind::UNLOCATED.into(),
        recipe_number::UNLOCATED | recipe_number::UNKNOWN => return kind::UNKNOWN.into(),
        recipe_number::NONE => return kind::NONE.into(),
        _ if work.is_surveyed != 0 => {
            put_word(entry, 0, base);
            put_word(entry, 8, number.into());
            entry.header.len = 16;
            return kind::DEFERRED.into();
        }
        _ => {}
    }
    let Some(recipe) = LABEL_RECIPES.get(number.into()) else { return 0 };
    if let failure @ ..FOUND = evaluate(owner, work, &recipe.value, [number.into(), 0, base]) {
        return failure;
    }
    let value = black_box(&*work).value;
    if let Some(kind) = recipe.number_kind() {
        return put_number(entry, kind, value);
    } else if label_settings().has(Origin::Goroutine) && recipe.form >= form::GO_MAP {
        return read_go_labels(owner, value, (recipe.form == form::GO_MAP).into());
    } else if let failure @ ..FOUND =
        evaluate(owner, work, &recipe.length, [number.into(), 1, base])
    {
        return failure;
    }
    entry.header.fold = recipe.fold;
    entry.header.flags = if recipe.form == form::COUNTED_TEXT { flag::COUNTED } else { 0 }
        | if recipe.value.ends_in_kernel() { flag::IN_KERNEL } else { 0 };
    read_text(owner, value, black_box(&*work).value)
}

/// Adds an entry for the Go string at `address`: a pointer and a length.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_go_string(owner: u64, address: u64, flags: u64) -> u64 {
    let Some(entry) = workspace_for(owner, Origin::Goroutine).and_then(open_entry) else {
        return 0;
    };
    entry.header.flags = flag::COUNTED | flags as u16;
    let kind = match (read_user_word(address), read_user_word(address + 8)) {
        (Some(text), Some(len)) => read_text(owner, text, len),
        _ => kind::UNKNOWN.into(),
    };
    close_entry(owner, kind);
    black_box(0)
}

/// The layout of a Go map's first bucket: a byte for each of its eight cells, then their keys, and
/// then their values.
const BUCKET_KEYS: u64 = 8;
const BUCKET_VALUES: u64 = BUCKET_KEYS + 8 * 16;
/// A cell with a smaller byte is empty.
const LEAST_FULL_CELL: u8 = 5;

/// Adds a key and a value for each of a goroutine's labels. Returns the kind of the entry that ends
/// them, which is `NONE` if those are all.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_go_labels(owner: u64, labels: u64, is_map: u64) -> u64 {
    let Some(work) = workspace_for(owner, Origin::Goroutine) else { return 0 };
    let Some(first) = read_user_word(labels) else { return kind::UNKNOWN.into() };
    if first == 0 {
        return kind::NONE.into();
    }
    // The cursor holds the first key, the byte of each cell, and the number of labels.
    let described = if is_map != 0 {
        // Only a map of more than eight has several buckets, and then a logarithm in this byte.
        let has_one_bucket = read_user_word(first + 8).is_some_and(|word| word >> 8 & 0xff == 0);
        let bucket = read_user_word(first + 16).filter(|_| has_one_bucket);
        bucket.and_then(|bucket| match bucket {
            0 => Some([0; 3]),
            _ => Some([bucket + BUCKET_KEYS, read_user_word(bucket)?, MAX_GO_LABELS]),
        })
    } else {
        read_user_word(labels + 8).map(|len| [first, u64::MAX, len])
    };
    let Some(described) = described else { return kind::UNKNOWN.into() };
    work.cursor = described;
    let (stride, to_value) = if is_map != 0 { (16, BUCKET_VALUES - BUCKET_KEYS) } else { (32, 16) };
    for index in 0..MAX_GO_LABELS {
        let [keys, cells, len] = black_box(&*work).cursor;
        if index >= len {
            break;
        } else if (cells >> (8 * index)) as u8 >= LEAST_FULL_CELL {
            add_go_string(owner, keys + stride * index, flag::KEY.into());
            add_go_string(owner, keys + stride * index + to_value, 0);
        }
    }
    if black_box(&*work).cursor[2] > MAX_GO_LABELS { kind::UNKNOWN } else { kind::NONE }.into()
}
