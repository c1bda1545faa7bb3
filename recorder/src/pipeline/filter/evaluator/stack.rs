//! The `stack` tests. One holds once it holds of a frame. It fails if it holds of no frame that is
//! known, and could not of any that is missing.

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
        let (mut holding, mut outcome, mut reaches_user) = (Facts::NONE, Ok(()), false);
        let (is_walked, mut is_past_user_leaf) = (sample.attr.user_stack().is_walked(), false);
        let frames = [(sample.mode(), sample.ip)].into_iter().chain(sample.frames());
        for (index, (mode, address)) in frames.enumerate() {
            // A frame that nothing maps is no frame, unless it is the sampled instruction or
            // nothing at all is known to be mapped.
            let must_be_mapped =
                mode == Mode::User && (index == 0 || !thread.process.was_described());
            let is_return = is_walked
                && mode == Mode::User
                && index > 0
                && std::mem::replace(&mut is_past_user_leaf, true);
            let found = code_mapping(thread, mode, address).and_then(|mapping| match mapping {
                _ if is_missing(address) => Err(UndecidedCause::CutStack),
                None if must_be_mapped && address != 0 => Err(UndecidedCause::LostRecords),
                Some(mapping) if is_return => {
                    self.facts_of_call(thread, mapping, address, sample.time)
                }
                _ => self.facts_at(thread, mapping, mode, address, sample.time),
            });
            match found {
                Ok(facts) => holding = holding | facts,
                Err(cause) => outcome = outcome.and(Err(cause)),
            }
            reaches_user |= mode == Mode::User;
        }
        let open = self.stack_facts & !holding;
        let possible = match unexplored {
            _ if outcome.is_err() => open,
            _ if open.is_empty() || !sample.is_cut() => Facts::NONE,
            Some(words) => open & self.facts_of_words(words, thread, sample.time),
            None if reaches_user => open & self.facts_of_process(thread, sample.time),
            None => open,
        };
        self.values.learn(self.stack_facts & !possible, holding);
        outcome.and(if possible.is_empty() { Ok(()) } else { Err(UndecidedCause::CutStack) })
    }

    /// Of the call that returns to an address. Its code is read only where that makes a difference.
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
        // An excerpt has only the mappings that its frames are in.
        if thread.is_stale() || thread.machine.symbols.is_sealed() {
            return !Facts::NONE;
        }
        thread.process.present_code().fold(Facts::NONE, |all, mapping| {
            let code =
                self.code_of(&thread.machine.symbols, mapping.dso, || thread.offer_way_to(mapping));
            all | code
                .filter(|code| time >= code.valid_from)
                .map_or(!Facts::NONE, |code| code.anywhere)
        })
    }

    /// The tests that may hold where one of the words returns to, as the kernel's scan has it.
    fn facts_of_words(&mut self, words: &[u64], thread: &ThreadView, time: u64) -> Facts {
        let mut possible = Facts::NONE;
        for word in words.iter().map(|word| word & Architecture::NATIVE.address_mask()) {
            let found = code_mapping(thread, Mode::User, word).ok().flatten();
            let Some(mapping) = found.filter(|_| !is_interpreted(word)) else { continue };
            let is_after_call =
                || thread.machine.symbols.follows_call(mapping.place(word)) != Some(false);
            let [at, before] = [word, word.wrapping_sub(1)].map(|address| {
                self.facts_at(thread, Some(mapping), Mode::User, address, time)
                    .unwrap_or(!Facts::NONE)
            });
            possible = possible | at;
            if before != at && is_after_call() {
                possible = possible | before;
            }
        }
        possible
    }

    /// The stretches of a process's code, in order, outside which no `stack` test can hold.
    pub fn stack_suspects(&mut self, machine: &Machine, pid: Pid) -> Vec<Range<u64>> {
        let wanted = self.stack_facts;
        let interpreter = machine.process(pid).interpreter.as_ref();
        if interpreter.is_some_and(|it| it.build.reading.is_ok()) && !wanted.is_empty() {
            return std::iter::once(0..u64::MAX).collect();
        }
        let suspect = |mapping: &Mapping| {
            let offer_way = || machine.offer_way_to(pid, mapping);
            let is_jit =
                matches!(machine.symbols.dso(mapping.dso).description.origin, Origin::Jit(_));
            let Some(code) =
                self.code_of(&machine.symbols, mapping.dso, offer_way).filter(|_| !is_jit)
            else {
                return Some(mapping.start..mapping.end);
            };
            let matches = |&(_, facts): &(u64, Facts)| !(facts & wanted).is_empty();
            let (first, last) =
                (code.ranges.iter().position(matches)?, code.ranges.iter().rposition(matches)?);
            let offsets = mapping.place(mapping.start).offset..mapping.place(mapping.end).offset;
            let start = code.ranges[first].0.max(offsets.start);
            let end = code.ranges.get(last + 1).map_or(offsets.end, |next| next.0.min(offsets.end));
            (start < end).then(|| start.wrapping_add(mapping.bias)..end.wrapping_add(mapping.bias))
        };
        let mappings = machine.process(pid).present_code().filter(|_| !wanted.is_empty());
        mappings.filter_map(suspect).collect()
    }
}
