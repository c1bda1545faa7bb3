//! Moves a function's probes to instructions that the kernel emulates, since a hit on one that it
//! must step costs several times more.
//!
//! An entry's probe may move forward, and a return's backward, but only across a few trivial
//! instructions. Each call must still pass exactly one entry and one exit. A conditional jump may be
//! an exit for just one of its ways, since the eBPF program sees the flags that it is about to test.

use foldhash::{HashMap, HashSet};
use recorder_common::probes::{Condition, Trap};

use super::flow::{Body, DecodedInstruction, Flow};

/// The most instructions that a probe moves across.
const MAX_SKIPPED: usize = 24;
/// How often the exits are chosen again because one call would pass two of them.
const MAX_ROUNDS: usize = 8;
/// The most exits with a condition in one function. A call may hit them all, which must cost less
/// than a step.
const MAX_CONDITIONAL: usize = 6;

/// An instruction at which a call is taken to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub offset: u64,
    /// Set for a conditional jump at which the call ends only if this holds.
    pub condition: Option<Condition>,
}

/// Whether the probe of a return may be moved there.
pub type IsUsable<'a> = &'a dyn Fn(Exit) -> bool;

/// The instructions that every call of `body` passes once as it begins, of which all but the last are
/// trivial. `targets` are those of all jumps that may lead into it.
pub fn prologue<'a>(body: &'a Body, targets: &HashSet<u64>) -> &'a [DecodedInstruction] {
    // A jump table may lead anywhere, but not back before the first branch of a function.
    let once = body.instructions.iter().take_while(|it| !targets.contains(&it.offset));
    let once = &body.instructions[..once.take(MAX_SKIPPED + 1).count()];
    let last = once.iter().position(|it| !it.effects.is_trivial);
    last.map_or(once, |last| &once[..=last])
}

/// The control flow of a function, and of those that it jumps to.
pub struct Graph<'a> {
    instructions: HashMap<u64, (&'a Body, usize)>,
    predecessors: HashMap<u64, Vec<u64>>,
    /// The first instructions of the function's copies.
    entries: &'a [u64],
    /// Whether some jumps have unknown targets, as through a table.
    is_incomplete: bool,
}

impl<'a> Graph<'a> {
    /// `has_hidden_jump` says whether an instruction may lead back into the bodies in an unknown way.
    pub fn new(
        bodies: &'a [Body],
        entries: &'a [u64],
        has_hidden_jump: impl Fn(&DecodedInstruction) -> bool,
    ) -> Self {
        let all = || {
            bodies.iter().flat_map(|body| (0..body.instructions.len()).map(move |it| (body, it)))
        };
        let mut graph = Self {
            instructions: all()
                .map(|at @ (body, index)| (body.instructions[index].offset, at))
                .collect(),
            predecessors: HashMap::default(),
            entries,
            is_incomplete: bodies.iter().flat_map(|body| &body.instructions).any(has_hidden_jump),
        };
        for (body, index) in all() {
            let DecodedInstruction { offset, flow, .. } = body.instructions[index];
            if flow != Flow::Table {
                for next in body.successors(index) {
                    graph.predecessors.entry(next).or_default().push(offset);
                }
            }
        }
        graph
    }

    pub fn at(&self, offset: u64) -> Option<&'a DecodedInstruction> {
        self.instructions.get(&offset).map(|&(body, index)| &body.instructions[index])
    }

    /// Where a thread goes on from an instruction, unless its stack has been smashed.
    fn successors(&self, offset: u64) -> Vec<u64> {
        let (body, index) = self.instructions[&offset];
        let mut next = body.successors(index);
        let instruction = &body.instructions[index];
        if let (Some(is_taken), Flow::Branch(target)) =
            (instruction.effects.is_taken_if_intact, instruction.flow)
        {
            next.retain(|&it| (it == target) == is_taken);
        }
        next
    }

    /// Where a thread goes on from an exit at which its call has ended.
    fn ways_out(&self, exit: Exit) -> Vec<u64> {
        let mut next = self.successors(exit.offset);
        if let (Some(condition), Some(jump)) = (exit.condition, self.at(exit.offset)) {
            let is_taken = jump.effects.condition == Some(condition);
            next.retain(|&it| (jump.flow == Flow::Branch(it)) == is_taken);
        }
        next
    }

    /// All the instructions from those in `pending` on, if each way soon returns, and passes only
    /// jumps and trivial instructions.
    fn epilogue_from(&self, mut pending: Vec<u64>) -> Option<HashSet<u64>> {
        let mut passed = HashSet::default();
        // Counting each way apart also ends the search in a loop.
        for _ in 0..=MAX_SKIPPED {
            let Some(offset) = pending.pop() else { return Some(passed) };
            let instruction = self.at(offset)?;
            match instruction.flow {
                Flow::Return | Flow::Jump(_) | Flow::Branch(_) => {}
                Flow::Continue if instruction.effects.is_trivial => {}
                _ => return None,
            }
            passed.insert(offset);
            pending.extend(self.successors(offset));
        }
        None
    }

    fn leads_to(&self, from: u64, to: u64) -> bool {
        let (mut pending, mut visited) = (vec![from], HashSet::default());
        while let Some(offset) = pending.pop() {
            if self.at(offset).is_some() && visited.insert(offset) {
                pending.extend(self.successors(offset));
            }
        }
        visited.contains(&to)
    }

    /// The exit for the way from a conditional jump to `next`, if its other way goes on with the call.
    /// A jump in a loop is refused, since it would be hit on each turn.
    fn conditional_exit(&self, jump: &DecodedInstruction, next: u64) -> Option<Exit> {
        let other = self.successors(jump.offset).into_iter().find(|&it| it != next)?;
        let goes_on = self.at(other).is_some() && self.epilogue_from(vec![other]).is_none();
        let condition = jump.effects.condition?;
        let condition =
            Some(if jump.flow == Flow::Branch(next) { condition } else { condition.negated() });
        (goes_on && self.epilogue_from(vec![next]).is_some() && !self.leads_to(other, jump.offset))
            .then_some(Exit { offset: jump.offset, condition })
    }

    /// Usable jumps of which every way to the return at `offset` passes one, in its epilogue.
    fn cut_before(&self, offset: u64, is_usable: IsUsable) -> Option<Vec<Exit>> {
        let (mut pending, mut visited, mut cut) = (vec![offset], HashSet::default(), Vec::new());
        while let Some(offset) = pending.pop() {
            let before = self.predecessors.get(&offset).map_or(&[][..], Vec::as_slice);
            // Only padding is never reached. Other code without a predecessor catches exceptions.
            if self.entries.contains(&offset)
                || before.is_empty() && !self.at(offset)?.effects.is_no_op
            {
                return None;
            }
            for &previous in before.iter().filter(|&&it| visited.insert(it)) {
                let instruction = self.at(previous)?;
                let is_jump = matches!(instruction.flow, Flow::Jump(_) | Flow::Branch(_));
                if instruction.effects.is_call && self.reports_smashed_stack(previous) {
                    continue;
                }
                (is_jump || instruction.effects.is_trivial).then_some(())?;
                let exit = match self.epilogue_from(self.successors(previous)) {
                    Some(_) => Exit { offset: previous, condition: None },
                    None => {
                        self.conditional_exit(instruction, offset).filter(|&it| is_usable(it))?
                    }
                };
                if is_jump && instruction.effects.trap == Trap::Emulated && is_usable(exit) {
                    // An unknown jump could bypass any site but the stack protector's.
                    (!self.is_incomplete || instruction.effects.is_taken_if_intact.is_some())
                        .then_some(())?;
                    cut.push(exit);
                } else {
                    pending.push(previous);
                }
            }
        }
        Some(cut).filter(|cut| !cut.is_empty())
    }

    /// Whether only a failed check of the canary leads to this call, which then never returns.
    fn reports_smashed_stack(&self, call: u64) -> bool {
        let is_failed_check = |&jump: &u64| !self.successors(jump).contains(&call);
        self.predecessors.get(&call).is_some_and(|before| before.iter().all(is_failed_check))
    }

    /// For each of the `returns`, the exits that stand for it, which is itself if there are none.
    pub fn exits(&self, returns: &[u64], is_usable: IsUsable) -> Vec<Vec<Exit>> {
        let unmoved = |&offset: &u64| vec![Exit { offset, condition: None }];
        let mut banned = HashSet::default();
        for _ in 0..MAX_ROUNDS {
            let is_usable = |it: Exit| !banned.contains(&it.offset) && is_usable(it);
            let mut spare = MAX_CONDITIONAL;
            let mut moved = |offset| {
                self.at(offset).filter(|it| it.effects.trap == Trap::Stepped)?;
                let cut = self.cut_before(offset, &is_usable)?;
                spare =
                    spare.checked_sub(cut.iter().filter(|it| it.condition.is_some()).count())?;
                Some(cut)
            };
            let exits = Vec::from_iter(returns.iter().map(|it| moved(*it).unwrap_or(unmoved(it))));
            let sites = HashSet::from_iter(exits.iter().flatten().map(|it| it.offset));
            // Of two exits on one way the later goes, unless it is a return.
            let doubled = exits.iter().flatten().flat_map(|&exit| {
                let later = self.epilogue_from(self.ways_out(exit)).unwrap_or_default().into_iter();
                let later = later.filter(|offset| sites.contains(offset));
                later.map(move |later| if returns.contains(&later) { exit.offset } else { later })
            });
            let doubled = Vec::from_iter(doubled);
            if doubled.is_empty() {
                return exits;
            }
            banned.extend(doubled);
        }
        returns.iter().map(unmoved).collect()
    }
}
