//! Evaluates the `stack` tests. A test is true if it matches any frame. It is false if it matches
//! no known frame and could not match any missing frame. Otherwise it is unknown.

use std::ops::Range;

use recorder_common::field::Facts;
use recorder_common::kernel::Architecture;

use super::{Evaluator, code_mapping};
use crate::format::Pid;
use crate::format::interpreted::{is_interpreted, is_missing};
use crate::format::note::UndecidedCause;
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::machine::{Machine, Mapping, ThreadView};
use crate::symbols::Origin;

impl Evaluator {
    pub(super) fn learn_stack(
        &mut self,
        sample: &Sample,
        thread: &ThreadView,
        unexplored: Option<&[u64]>,
    ) -> Result<(), UndecidedCause> {
        if self.stack_facts.is_empty() {
            return Ok(());
        }
        let mut holding = Facts::NONE;
        let mut outcome = Ok(());
        let mut reaches_user = false;
        let is_walked = sample.attr.user_stack().is_walked();
        let mut is_past_user_leaf = false;
        let frames = [(sample.mode(), sample.ip)].into_iter().chain(sample.frames());
        for (index, (mode, address)) in frames.enumerate() {
            // An unmapped address is taken to be garbage from the walk. It means that records were
            // lost only if it is the sampled instruction, or if none of the process's mappings is
            // known.
            let must_be_mapped =
                mode == Mode::User && (index == 0 || !thread.process.was_described());
            let is_walked_frame = is_walked && mode == Mode::User && index > 0;
            let is_return = is_walked_frame && is_past_user_leaf;
            is_past_user_leaf |= is_walked_frame;
            let found = code_mapping(thread, mode, address).and_then(|mapping| {
                if is_missing(address) {
                    return Err(UndecidedCause::CutStack);
                }
                match mapping {
                    None if must_be_mapped && address != 0 => Err(UndecidedCause::LostRecords),
                    Some(mapping) if is_return => {
                        self.facts_of_call(thread, mapping, address, sample.time)
                    }
                    _ => self.facts_at(thread, mapping, mode, address, sample.time),
                }
            });
            match found {
                Ok(facts) => holding = holding | facts,
                Err(cause) => outcome = outcome.and(Err(cause)),
            }
            reaches_user |= mode == Mode::User;
        }
        let unmatched = self.stack_facts & !holding;
        // The tests that a missing or unreadable frame could still match.
        let possible = if outcome.is_err() {
            unmatched
        } else if unmatched.is_empty() || !sample.is_cut() {
            Facts::NONE
        } else if let Some(words) = unexplored {
            unmatched & self.facts_of_words(words, thread, sample.time)
        } else if reaches_user {
            unmatched & self.facts_of_process(thread, sample.time)
        } else {
            unmatched
        };
        self.values.learn(self.stack_facts & !possible, holding);
        outcome.and(if possible.is_empty() { Ok(()) } else { Err(UndecidedCause::CutStack) })
    }

    /// The facts of the call instruction that returns to `address`. The code is read to confirm the
    /// call only if the facts differ between `address` and the byte before it.
    fn facts_of_call(
        &mut self,
        thread: &ThreadView,
        mapping: &Mapping,
        address: u64,
        time: u64,
    ) -> Result<Facts, UndecidedCause> {
        let mut facts_at =
            |address| self.facts_at(thread, Some(mapping), Mode::User, address, time);
        let (at, before) = (facts_at(address)?, facts_at(address.saturating_sub(1))?);
        Ok(if before != at && thread.call_site(address) < address { before } else { at })
    }

    /// The tests that may hold somewhere in the process's code.
    fn facts_of_process(&mut self, thread: &ThreadView, time: u64) -> Facts {
        // A stale process may have unknown mappings. So may a process in an excerpt of the window,
        // which has only the mappings that its frames are in.
        if thread.is_stale() || thread.machine.symbols.is_recording_only() {
            return Facts::ALL;
        }
        thread.process.code_since_exec().fold(Facts::NONE, |all, mapping| {
            let code = self.binary_facts(&thread.machine.symbols, mapping.dso, || {
                thread.note_binary_reachable(mapping);
            });
            all | code
                .filter(|code| time >= code.valid_from)
                .map_or(Facts::ALL, |code| code.anywhere)
        })
    }

    /// The tests that may hold if any of `words` is a return address. This follows the scan of the
    /// stack in the kernel's filter.
    fn facts_of_words(&mut self, words: &[u64], thread: &ThreadView, time: u64) -> Facts {
        let mut possible = Facts::NONE;
        for word in words.iter().map(|word| word & Architecture::NATIVE.address_mask()) {
            let Ok(Some(mapping)) = code_mapping(thread, Mode::User, word) else { continue };
            if is_interpreted(word) {
                continue;
            }
            let is_after_call =
                || thread.machine.symbols.follows_call(mapping.place(word)) != Some(false);
            let [at, before] = [word, word.wrapping_sub(1)].map(|address| {
                self.facts_at(thread, Some(mapping), Mode::User, address, time)
                    .unwrap_or(Facts::ALL)
            });
            possible = possible | at;
            if before != at && is_after_call() {
                possible = possible | before;
            }
        }
        possible
    }

    /// The address ranges of a process's code, in order, outside which no `stack` test can hold.
    pub fn stack_candidate_ranges(&mut self, machine: &Machine, pid: Pid) -> Vec<Range<u64>> {
        let wanted = self.stack_facts;
        if wanted.is_empty() {
            return Vec::new();
        }
        let interpreter = machine.process(pid).interpreter.as_ref();
        if interpreter.is_some_and(|it| it.build.frame_access.is_ok()) {
            return std::iter::once(0..u64::MAX).collect();
        }
        let candidate_range = |mapping: &Mapping| {
            let offer_way = || machine.note_binary_reachable(pid, mapping);
            let is_jit =
                matches!(machine.symbols.dso(mapping.dso).description.origin, Origin::Jit(_));
            let code = match self.binary_facts(&machine.symbols, mapping.dso, offer_way) {
                Some(code) if !is_jit => code,
                _ => return Some(mapping.start..mapping.end),
            };
            let matches = |&(_, facts): &(u64, Facts)| !(facts & wanted).is_empty();
            let first = code.ranges.iter().position(matches)?;
            let last = code.ranges.iter().rposition(matches)?;
            let offsets = mapping.place(mapping.start).offset..mapping.place(mapping.end).offset;
            let start = code.ranges[first].0.max(offsets.start);
            let end = code.ranges.get(last + 1).map_or(offsets.end, |next| next.0.min(offsets.end));
            (start < end).then(|| start.wrapping_add(mapping.bias)..end.wrapping_add(mapping.bias))
        };
        machine.process(pid).code_since_exec().filter_map(candidate_range).collect()
    }
}
