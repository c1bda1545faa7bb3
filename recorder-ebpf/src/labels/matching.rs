//! Decides a filter's tests on the labels of a sample, as far as that takes no more than comparing.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::labels::matching::{LabelTest, LabelTests, MAX_TESTS, Name, TEXT_WORDS, text};
use recorder_common::labels::{Entry, MAX_GO_LABELS, MAX_LABELS, Workspace, flag, kind};

use super::{SAMPLED, entry_at, label_settings, padded_size, payload_word, workspace};
use crate::decide::scratch;

#[map]
static LABEL_TESTS: Array<LabelTests> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The [`Name::key_len`] of a name that could not be read.
const ANY_KEY: u64 = u64::MAX;

#[inline(always)]
pub fn has_tests() -> bool {
    label_settings().are_on() && LABEL_TESTS.get(0).is_some_and(|tests| tests.len != 0)
}

/// The sample's labels must have been read.
#[inline(always)]
pub fn test_labels() {
    let Some(work) = workspace(SAMPLED) else { return };
    (work.progress.offset, work.progress.seen, work.progress.name) = (0, 0, Name::default());
    if test_entry() != 0 {
        test_further_entries();
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn test_further_entries() -> u64 {
    for _ in 1..MAX_LABELS as u64 + 2 * MAX_GO_LABELS {
        if test_entry() == 0 {
            break;
        }
    }
    black_box(0)
}

/// Applies the tests to the present entry, and moves on to the next. Returns 0 if there is none.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn test_entry() -> u64 {
    let (Some(work), Some(tests)) = (workspace(SAMPLED), LABEL_TESTS.get(0)) else { return 0 };
    let entry = entry_at(&mut work.list, work.progress.offset);
    let (header, name) = (entry.header, &mut work.progress.name);
    name.label = header.label.into();
    if header.flags & flag::KEY != 0 {
        name.key_len = if header.kind == kind::TEXT { u64::from(header.len) + 1 } else { ANY_KEY };
        name.key =
            [payload_word(entry, 0), if header.len > 8 { payload_word(entry, 1) } else { 0 }];
    } else {
        apply(0, work, tests);
        if tests.len > 1 {
            apply_further_tests();
        }
        black_box(&mut *work).progress.name = Name::default();
    }
    work.progress.offset += padded_size(&header);
    (work.progress.offset < work.list.len).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn apply_further_tests() -> u64 {
    let Some(tests) = LABEL_TESTS.get(0).filter(|_| label_settings().are_on()) else { return 0 };
    for index in (1..MAX_TESTS as u64).take_while(|&index| black_box(index) < tests.len) {
        apply_test(index);
    }
    black_box(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn apply_test(index: u64) -> u64 {
    if let (Some(work), Some(tests)) = (workspace(SAMPLED), LABEL_TESTS.get(0)) {
        apply(index, work, tests);
    }
    black_box(0)
}

#[inline(always)]
fn apply(index: u64, work: &mut Workspace, tests: &LabelTests) {
    let index = index as usize % MAX_TESTS;
    let (test, name) = (&tests.tests[index], &work.progress.name);
    let entry = entry_at(&mut work.list, work.progress.offset);
    if name.label != test.name.label {
        return;
    }
    let differences = name.key_len ^ test.name.key_len
        | name.key[0] ^ test.name.key[0]
        | name.key[1] ^ test.name.key[1];
    let holds = if differences == 0 {
        work.progress.seen |= 1 << index;
        holds(test, entry)
    } else if name.key_len == ANY_KEY {
        work.progress.seen |= 1 << index;
        None
    } else {
        // The goroutine's labels end here, and none of them was the wanted one.
        let is_complete = name.key_len == 0 && entry.header.kind == kind::NONE;
        (is_complete && work.progress.seen >> index & 1 == 0).then_some(false)
    };
    if let Some(holds) = holds
        && let Some(scratch) = scratch()
    {
        scratch.values.learn_one(black_box(test.fact) as u8, holds);
    }
}

/// `None` if userspace must decide.
#[inline(always)]
fn holds(test: &LabelTest, entry: &Entry) -> Option<bool> {
    let number = |test_index: usize| {
        (test.has_numbers != 0).then(|| test.numbers[test_index].holds_for(payload_word(entry, 0)))
    };
    match entry.header.kind {
        kind::NONE => Some(false),
        kind::SIGNED => number(0),
        kind::UNSIGNED | kind::HEX => number(1),
        // None of these is named like a file.
        kind::LOCK | kind::PIPE | kind::SOCKET => (test.words[0] as u8 == b'/').then_some(false),
        // Userspace ends a text that is cut with an ellipsis.
        kind::TEXT
            if entry.header.flags & flag::CUT != 0
                && u64::from(entry.header.len) < test.text_len =>
        {
            None
        }
        kind::TEXT => {
            let len = u64::from(entry.header.len);
            let differences = (0..TEXT_WORDS).fold(0, |bits, it| {
                bits | payload_word(entry, it) & test.masks[it] ^ test.words[it]
            });
            match test.text {
                _ if len < test.text_len || differences != 0 => Some(false),
                text::HOLDS => Some(true),
                text::HOLDS_IF_ALL => {
                    Some(len == test.text_len && entry.header.flags & flag::CUT == 0)
                }
                _ => None,
            }
        }
        _ => None,
    }
}
