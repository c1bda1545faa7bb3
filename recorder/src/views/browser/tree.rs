//! The lines of the call tree.

use foldhash::HashMap;

use super::page::{Content, Line, share};
use crate::profile::calls::{BranchId, CallGraph, MAX_BRANCHES};
use crate::profile::histogram::Weight;

/// A branch is open at first if it has this part of the whole.
const OPEN_FROM_PART: u64 = 20;

/// Whether each branch that the user has opened or closed is open.
pub type Folds = HashMap<BranchId, bool>;

pub fn lines(graph: &CallGraph, folds: &Folds) -> Vec<Line> {
    let mut callees = HashMap::<_, Vec<_>>::default();
    for (id, (&(caller, _), _)) in (0..).zip(graph.tree.iter()) {
        callees.entry(caller).or_default().push(id);
    }
    let period = |id: &BranchId| graph.tree.get(*id).1.period;
    // The heaviest is taken first, from the end.
    let mut take_callees = |caller| {
        let mut ids = callees.remove(&caller).unwrap_or_default();
        ids.sort_by_key(period);
        ids
    };
    let mut pending = Vec::from_iter(take_callees(None).into_iter().map(|id| (id, 0)));
    let is_full = graph.tree.len() == MAX_BRANCHES;
    let notice = "The tree is full, so later stacks count only as far as it has them";
    let mut lines = Vec::from_iter(is_full.then(|| Line::heading(notice)));
    while let Some((id, depth)) = pending.pop() {
        let ((&(_, function), total), callees) = (graph.tree.get(id), take_callees(Some(id)));
        let own = Weight {
            period: callees.iter().map(period).fold(total.period, u64::saturating_sub),
            ..total
        };
        let is_open =
            folds.get(&id).copied().unwrap_or(total.period >= graph.whole.period / OPEN_FROM_PART);
        lines.push(Line {
            shares: [share(total, graph.whole), share(own, graph.whole).filter(|_| own.period > 0)],
            content: Content::Branch {
                id,
                function,
                depth,
                is_open: (!callees.is_empty()).then_some(is_open),
            },
        });
        pending.extend(callees.into_iter().filter(|_| is_open).map(|callee| (callee, depth + 1)));
    }
    lines
}
