//! Evaluates the `stack` tests. A test is true if it matches any frame. It is false if it matches
//! no known frame and could not match any missing or unnamed frame. Otherwise it is unknown.

use std::ops::Range;

use recorder_common::field::Facts;
use recorder_common::kernel::Architecture;

use super::{Evaluator, code_mapping};
use crate::format::Pid;
use crate::format::interpreted::{is_interpreted, is_missing};
use crate::format::note::{Cut, UndecidedCause};
use crate::format::record::Mode;
use crate::format::sample::{Sample, marker};
use crate::machine::{Machine, Mapping, ThreadView};
use crate::pipeline::filter::unnamed::EvalLoop;
use crate::symbols::Origin;
use crate::symbols::jit::Runtime;

fn has_interpreted_frame(sample: &Sample) -> bool {
    sample.frames().any(|(_, address)| is_interpreted(address))
}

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
        let (mut reaches_user, mut has_missing) = (false, false);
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
                has_missing |= is_missing(address);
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
        if outcome.is_err() || unmatched.is_empty() {
            self.values.learn(holding & self.stack_facts, holding);
            return outcome;
        }
        // A stack that is cut only for its interpreted frames has no mark at its end.
        let has_mark = sample.callchain.last().is_some_and(|it| it.get() == marker::USER);
        let is_native_whole =
            !sample.is_cut() || has_missing && !has_mark && sample.marks.cut != Some(Cut::TooDeep);
        // The tests that a missing native frame could still match.
        let in_native = if is_native_whole {
            Facts::NONE
        } else if let Some(words) = unexplored {
            unmatched & self.facts_of_words(words, thread, sample.time)
        } else if reaches_user {
            unmatched & self.facts_of_process(thread, sample.time)
        } else {
            unmatched
        };
        let may_hide =
            has_missing || !is_native_whole && self.may_miss_unnamed_frames(sample, thread);
        let has_unnamed = may_hide || self.has_unnamed_frame(sample, thread);
        let in_unnamed = if has_unnamed {
            unmatched & !self.facts_only_native(thread.machine, thread.pid)
        } else {
            Facts::NONE
        };
        self.values.learn(self.stack_facts & !(in_native | in_unnamed), holding);
        match (in_native.is_empty(), in_unnamed.is_empty()) {
            (true, true) => Ok(()),
            (true, false) if !may_hide => Err(UndecidedCause::UnnamedCode),
            _ => Err(UndecidedCause::CutStack),
        }
    }

    /// Whether the frames that a cut stack lacks may be an interpreter's or a JVM's.
    fn may_miss_unnamed_frames(&self, sample: &Sample, thread: &ThreadView) -> bool {
        let were_read = has_interpreted_frame(sample);
        thread.process.jvm.is_some()
            || thread.process.code_since_exec().any(|mapping| {
                let mut loops =
                    self.by_dso.get(&mapping.dso).into_iter().flat_map(|it| &it.eval_loops);
                thread.machine.symbols.runtime_of_dso(mapping.dso) == Some(Runtime::Java)
                    || loops.any(|it| !(were_read && it.is_readable))
            })
    }

    /// Whether a frame is generated code without a name, or runs interpreted frames that were not read.
    fn has_unnamed_frame(&self, sample: &Sample, thread: &ThreadView) -> bool {
        let (symbols, were_read) = (&thread.machine.symbols, has_interpreted_frame(sample));
        let hides = |eval_loop: &EvalLoop| !(were_read && eval_loop.is_readable);
        let addresses = sample.frames().filter(|it| it.0 == Mode::User).map(|it| it.1);
        let mut places = addresses
            .filter(|&it| !is_interpreted(it))
            .filter_map(|it| Some(code_mapping(thread, Mode::User, it).ok()??.place(it)));
        places.any(|place| match self.by_dso.get(&place.dso).filter(|code| !code.is_jit) {
            Some(code) => {
                code.eval_loops.iter().any(|it| it.offsets.contains(&place.offset) && hides(it))
            }
            None => match symbols.symbol_at(place) {
                Some(symbol) => EvalLoop::of(symbols.raw_name(symbol), symbol.range())
                    .is_some_and(|it| hides(&it)),
                None => {
                    !were_read
                        && matches!(symbols.dso(place.dso).description.origin, Origin::Jit(_))
                }
            },
        })
    }

    /// The tests for a name that the process's native code or the kernel has, and no interpreted function
    /// so far. Where Node gives each function code of its own, that counts as native.
    fn facts_only_native(&mut self, machine: &Machine, pid: Pid) -> Facts {
        let mut native = self.matched_in_kernel;
        for mapping in machine.process(pid).code_since_exec() {
            let embedded = self.matched_embedded.get(&mapping.dso).filter(|_| !machine.is_live());
            native = native | embedded.copied().unwrap_or_default();
            let code = self.binary_facts(&machine.symbols, mapping.dso, || {
                machine.note_binary_reachable(pid, mapping);
            });
            let code =
                code.filter(|it| !it.is_jit || machine.symbols.names_trampolines(mapping.dso));
            native = native | code.map_or(Facts::NONE, |code| code.anywhere);
        }
        native & !self.matched_interpreted & !self.code.stack_globs()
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
        let for_unnamed = wanted & !self.facts_only_native(machine, pid);
        let candidate_range = |mapping: &Mapping| {
            let offer_way = || machine.note_binary_reachable(pid, mapping);
            let is_jit =
                matches!(machine.symbols.dso(mapping.dso).description.origin, Origin::Jit(_));
            let code = match self.binary_facts(&machine.symbols, mapping.dso, offer_way) {
                Some(code) if !is_jit => code,
                _ => return Some(mapping.start..mapping.end),
            };
            let matches = |&(_, facts): &(u64, Facts)| !(facts & wanted).is_empty();
            let ranges = code.ranges_for_kernel(for_unnamed);
            let (first, last) =
                (ranges.iter().position(matches)?, ranges.iter().rposition(matches)?);
            let offsets = mapping.place(mapping.start).offset..mapping.place(mapping.end).offset;
            let start = ranges[first].0.max(offsets.start);
            let end = ranges.get(last + 1).map_or(offsets.end, |next| next.0.min(offsets.end));
            (start < end).then(|| start.wrapping_add(mapping.bias)..end.wrapping_add(mapping.bias))
        };
        machine.process(pid).code_since_exec().filter_map(candidate_range).collect()
    }
}
